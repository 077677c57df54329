#pragma once

#include <map>

#include "formats/numbers/number_format.hpp"
#include "support/bytes.hpp"
#include "support/files.hpp"

namespace nmgen {

using Metadata = std::map<std::string, std::string>;

/// What a safetensors header says of a tensor.
struct TensorInfo {
  std::string name;
  std::string type;  ///< As safetensors spells it: `BF16`, `I64`.
  std::vector<int64_t> shape;

  /// Nothing for the types that no kernel takes.
  std::optional<DType> dtype() const;

  /// Throws if the type is unknown, or the size is beyond any file's.
  int64_t size_in_bytes() const;

  /// As in `BF16 [4096, 64]`.
  std::string describe() const;

  bool operator==(const TensorInfo&) const = default;
};

/// A tensor in a mapped file.
struct Tensor : TensorInfo {
  std::span<const std::byte> bytes;
  std::shared_ptr<const MappedFile> file;

  SharedBytes shared() const { return {bytes, file}; }

  /// Call this when done with the bytes, so that resident memory does not grow with the model.
  void release() const { file->release(bytes); }
};

inline std::string tensor_type(DType dtype) { return std::string(format_of(dtype)->tensor_type); }

/// The safetensors library's order: wider types first, which aligns every tensor, and then by name.
bool stored_before(const TensorInfo& a, const TensorInfo& b);

}  // namespace nmgen
