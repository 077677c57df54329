// The public Context and Buffer, for programs with no CUDA of their own.
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/errors.hpp"

namespace nmgen {

using cuda::check;
using cuda::driver;

Context::Context(int ordinal) {
  int count = 0;
  check(driver().device_count(&count));
  if (ordinal < 0 || ordinal >= count) fail("there is no GPU {}: the driver sees {}, numbered from 0", ordinal, count);
  check(driver().device_at(&gpu_, ordinal));

  cuda::Context* context = nullptr;
  check(driver().retain_primary_context(&context, gpu_));
  if (const auto status = driver().push_context(context); !status.ok()) {
    (void)driver().release_primary_context(gpu_);
    cuda::throw_error(status);
  }
}

Context::~Context() {
  cuda::Context* popped = nullptr;
  (void)driver().pop_context(&popped);
  (void)driver().release_primary_context(gpu_);
}

Buffer::Buffer(size_t bytes) : memory_(bytes > 0 ? current_device().allocate(bytes) : nullptr), bytes_(bytes) {}

void Buffer::upload_bytes(std::span<const std::byte> from) {
  if (from.size() > size()) fail("cannot upload {} bytes to a buffer of {}", from.size(), size());
  current_device().upload(data(), from);
}

void Buffer::download_bytes(std::span<std::byte> to) const {
  if (to.size() > size()) fail("cannot download {} bytes from a buffer of {}", to.size(), size());
  current_device().download(to, data());
}

}  // namespace nmgen
