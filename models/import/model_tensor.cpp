#include "models/import/model_tensor.hpp"

#include "formats/safetensors/file.hpp"
#include "formats/weight/packing.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

constexpr int64_t task_bytes = 1 << 19;

int64_t row_count(const TensorInfo& tensor) { return tensor.shape.size() == 2 ? tensor.shape[0] : 1; }

SharedBytes read_all(int64_t rows, int64_t bytes, const ReadRows& read) {
  if (bytes == 0) return {};
  // Left uninitialised, so that each thread faults in its own pages.
  const std::shared_ptr<std::byte[]> buffer(new std::byte[bytes]);
  const int64_t row_bytes = bytes / rows;
  parallel_runs(rows, ceil_div(task_bytes, row_bytes),
                [&](int64_t first, int64_t end) { read(first, end, buffer.get() + first * row_bytes); });
  return {{buffer.get(), static_cast<size_t>(bytes)}, buffer};
}

}  // namespace

ReadRows ModelTensor::rows() const {
  if (decode) return decode;
  const std::span<const std::byte> bytes = parts.front()->bytes;
  const int64_t row_bytes = bytes.empty() ? 0 : std::ssize(bytes) / row_count(*this);
  return [=](int64_t first, int64_t end, std::byte* out) {
    std::copy_n(bytes.data() + first * row_bytes, (end - first) * row_bytes, out);
  };
}

SharedBytes ModelTensor::read() const {
  if (form.empty()) return parts.front()->shared();
  if (!is_transposed) return read_all(row_count(*this), size_in_bytes(), decode);
  const SharedBytes matrix = read_all(shape[1], size_in_bytes(), decode);
  return SharedBytes::own(transpose(matrix.bytes, shape[1], shape[0], dtype().value()));
}

void ModelTensor::write_to(const SafetensorsWriter& writer) const {
  if (form.empty()) return writer.copy(*parts.front());
  writer.write(name, 0, read().bytes);
  release();
}

int64_t ModelTensor::stored_bytes() const {
  int64_t bytes = 0;
  for (const Tensor* part : parts) bytes += std::ssize(part->bytes);
  return bytes;
}

void ModelTensor::release() const {
  for (const Tensor* part : parts) part->release();
}

}  // namespace nmgen
