#include "nmgen/device.hpp"
#include "runtime/cuda_device.hpp"
#include "support/errors.hpp"

namespace nmgen {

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
