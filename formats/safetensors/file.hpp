// Reading and writing safetensors files.
#pragma once

#include "formats/safetensors/tensor.hpp"

namespace nmgen {

constexpr int64_t max_file_tensors = 250'000;
constexpr int64_t max_tensor_dimensions = 64;

struct SafetensorsFile {
  std::filesystem::path path;
  Metadata metadata;
  std::vector<Tensor> tensors;  ///< In the file's order.
};

/// Maps the file and checks its header against it. Touches no tensor's bytes.
SafetensorsFile read_safetensors(const std::filesystem::path& path);

/// Whether the name is one that PyTorch's pickles have.
bool is_pickle_name(const std::filesystem::path& path);

[[noreturn]] void refuse_pickle(const std::filesystem::path& path);

/// A new safetensors file. Its header is written first, so that tensors can follow in pieces, from any thread.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorInfo> tensors, const Metadata& metadata);

  const std::filesystem::path& path() const { return file_.path(); }

  /// `metadata` must be as long as the first.
  void replace_metadata(const Metadata& metadata) const;

  /// Writes part of a tensor, `offset` bytes from its start.
  void write(const std::string& name, int64_t offset, std::span<const std::byte> bytes) const;

  /// Writes a tensor of another file, and releases it.
  void copy(const Tensor& tensor) const;

  /// Throws unless all that was written is stored.
  void finish() const { file_.finish(); }

 private:
  struct Extent {
    int64_t begin;
    int64_t end;
  };

  OutputFile file_;
  size_t metadata_bytes_ = 0;
  int64_t data_start_ = 0;
  std::map<std::string, Extent> extents_;
};

}  // namespace nmgen
