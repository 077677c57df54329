#include "models/import/model_tensor.hpp"

namespace nmgen {
namespace {

int64_t row_count(const TensorInfo& tensor) { return tensor.shape.size() == 2 ? tensor.shape[0] : 1; }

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
  const int64_t rows = is_transposed ? shape[1] : row_count(*this);
  const SharedBytes matrix = read_rows(decode, 0, rows, rows == 0 ? 0 : size_in_bytes() / rows);
  return is_transposed ? SharedBytes::own(transpose(matrix.bytes, rows, shape[0], dtype().value())) : matrix;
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
