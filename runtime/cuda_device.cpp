#include "runtime/cuda_device.hpp"

#include <map>

#include "generator/nvrtc.hpp"
#include "runtime/cuda_function.hpp"
#include "runtime/cuda_recording.hpp"
#include "runtime/gpus.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

using cuda::check;
using cuda::default_stream;
using cuda::driver;

Gpu current_gpu() {
  int handle = 0;
  check(driver().context_device(&handle));
  auto gpu = describe_gpu(handle);
  if (gpu.target.arch < 80) {
    fail("{} is {}, which is too old: nmgen needs sm_80 (Ampere) or later", gpu.target.gpu, gpu.target.arch_name());
  }
  return gpu;
}

cuda::TensorElement tensor_element(int bytes) {
  using Element = cuda::TensorElement;
  if (bytes == 1) return Element::uint8;
  if (bytes == 2) return Element::uint16;
  if (bytes == 4) return Element::uint32;
  if (bytes == 8) return Element::uint64;
  fail("a tensor map's elements have 1, 2, 4 or 8 bytes, not {}", bytes);
}

cuda::TensorSwizzle tensor_swizzle(int bytes) {
  using Swizzle = cuda::TensorSwizzle;
  if (bytes == 0) return Swizzle::none;
  if (bytes == 32) return Swizzle::bytes32;
  if (bytes == 64) return Swizzle::bytes64;
  if (bytes == 128) return Swizzle::bytes128;
  fail("a tensor map's swizzle spans 0, 32, 64 or 128 bytes, not {}", bytes);
}

/// Even the driver's synchronous copies and fills may return early, so each is queued and then waited for.
void complete(Status queued) {
  check(queued);
  check(driver().synchronize_stream(default_stream));
}

class CudaDevice : public Device {
 public:
  explicit CudaDevice(cuda::ContextId context) : resources_(context) {}

  const Target& target() const override { return gpu_.target; }
  const Compiler& compiler() const override { return Nvrtc::newest(version_.major); }
  int64_t l2_bytes() const override { return gpu_.l2_bytes; }

  std::string software() const override {
    return fmt::format("CUDA driver {}.{}, {}", version_.major, version_.minor, compiler().version());
  }

  std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) override {
    resources_.require_current();
    return std::make_unique<CudaFunction>(resources_, kernel, binary);
  }

  EncodedTensorMap encode(const TiledMatrix& matrix) const override {
    // The driver lists dimensions from the innermost, and leaves out the stride of that one.
    const uint64_t extents[] = {static_cast<uint64_t>(matrix.columns), static_cast<uint64_t>(matrix.rows)};
    const uint64_t strides[] = {static_cast<uint64_t>(matrix.row_bytes)};
    const uint32_t box[] = {static_cast<uint32_t>(matrix.box_columns), static_cast<uint32_t>(matrix.box_rows)};
    const uint32_t steps[] = {1, 1};
    alignas(128) EncodedTensorMap map{};  // CUDA 13 declares its own type so, though it documents 64.
    check(driver().encode_tensor_map(&map, tensor_element(matrix.element_bytes), 2, matrix.data, extents, strides, box,
                                     steps, cuda::TensorInterleave::none, tensor_swizzle(matrix.swizzle_bytes),
                                     cuda::TensorL2Promotion::bytes128, cuda::TensorFill::zero));
    return map;
  }

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    if (bytes == 0) return nullptr;
    resources_.require_current();
    resources_.release_dropped();
    void* memory = nullptr;
    const auto status = driver().allocate(&memory, bytes);
    if (cuda::Result{status.code} == cuda::Result::out_of_memory) {
      fail("{} is out of memory: {} more bytes were needed, and it has {} in all", gpu_.target.gpu, bytes,
           gpu_.memory_bytes);
    }
    check(status);
    return resources_.own(static_cast<std::byte*>(memory), driver().free);
  }

  void upload(void* to, std::span<const std::byte> from) override {
    if (!from.empty()) complete(driver().upload(to, from.data(), from.size(), default_stream));
  }

  void download_after(Stream stream, std::span<std::byte> to, const void* from) override {
    if (!to.empty()) check(driver().download(to.data(), from, to.size(), stream));
    wait_for(stream);
  }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) complete(driver().copy(to, from, bytes, default_stream));
  }

  void fill(void* to, std::byte value, size_t bytes) override {
    if (bytes > 0) complete(driver().fill(to, value, bytes, default_stream));
  }

  void wait_for(Stream stream) override { check(driver().synchronize_stream(stream)); }
  void synchronize() override { check(driver().synchronize_context()); }

  std::unique_ptr<Recording> record(const std::function<void(Stream)>& work) override {
    resources_.require_current();
    return std::make_unique<CudaRecording>(resources_, work);
  }

 private:
  Gpu gpu_ = current_gpu();
  DriverVersion version_ = driver_version();
  cuda::ContextResources resources_;
};

Device& device_of(cuda::ContextId current) {
  static std::mutex mutex;
  // Never destroyed: static plans and buffers refer to their device until exit.
  static auto& devices = *new std::map<cuda::ContextId, CudaDevice>;
  const std::lock_guard lock(mutex);
  return devices.try_emplace(current, current).first->second;
}

}  // namespace

Device& current_device() {
  thread_local cuda::ContextId last_context = 0;
  thread_local Device* last_device = nullptr;
  const auto context = cuda::current_context_id();
  if (!last_device || context != last_context) {
    last_device = &device_of(context);
    last_context = context;
  }
  return *last_device;
}

bool has_gpu() noexcept {
  try {
    return !list_gpus().empty();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace nmgen
