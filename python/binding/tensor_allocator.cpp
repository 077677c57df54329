#include "python/binding/tensor_allocator.hpp"

#include <algorithm>
#include <mutex>

#include "python/binding/gpu_calls.hpp"

namespace nmgen::python {
namespace {

constexpr size_t alignment = 256;
constexpr size_t largest_shared_request = size_t{128} << 10;
constexpr size_t smallest_slab = size_t{32} << 10;
constexpr size_t requests_in_slab = 6;

void drop(nb::handle tensor) {
  if (!nb::is_alive()) return;  // The interpreter has ended.
  if (const nb::gil_scoped_acquire gil; gil.is_valid()) tensor.dec_ref();
}

/// Preparing a graph takes dozens of arrays, and making a tensor costs the host more than a launch does. Small arrays
/// therefore share one, a slab, which goes with the last of them.
class Slabs {
 public:
  explicit Slabs(NewTensor new_tensor) : new_tensor_(std::move(new_tensor)) {}

  std::shared_ptr<void> allocate(size_t bytes) {
    if (bytes > largest_shared_request) return tensor_of(bytes);
    bytes = (bytes + alignment - 1) / alignment * alignment;
    const std::lock_guard lock(mutex_);
    if (bytes > unused_) {
      const size_t size = std::max(smallest_slab, requests_in_slab * bytes);
      slab_ = tensor_of(size);
      unused_ = size;
    }
    unused_ -= bytes;
    return {slab_, slab_.get() + unused_};
  }

 private:
  std::shared_ptr<std::byte> tensor_of(size_t bytes) const {
    const nb::gil_scoped_acquire gil;
    nb::object tensor = new_tensor_(bytes);
    auto* const address = pointer<std::byte>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
    return {address, [held = tensor.release()](std::byte*) { drop(held); }};
  }

  NewTensor new_tensor_;
  std::mutex mutex_;
  std::shared_ptr<std::byte> slab_;
  size_t unused_ = 0;
};

}  // namespace

Allocator tensor_allocator(NewTensor new_tensor) {
  return [slabs = std::make_shared<Slabs>(std::move(new_tensor))](size_t bytes, void* /*stream*/) {
    return slabs->allocate(bytes);
  };
}

}  // namespace nmgen::python
