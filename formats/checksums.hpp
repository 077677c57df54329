// The checksums of a packed file, as docs/packed-format.md defines them.
#pragma once

#include <filesystem>
#include <span>

#include "formats/checkpoint.hpp"
#include "formats/safetensors_writer.hpp"

namespace nmgen {

/// A packed file's metadata, with room for the checksums of `tensors`.
Metadata with_blank_checksums(Metadata metadata, std::span<const TensorInfo> tensors);

/// Fills that room. Call it after the last tensor is written.
void fill_checksums(const SafetensorsWriter& writer);

/// Writes a packed file that has no checksums again, with them. Any other file is left alone.
void add_checksums(const std::filesystem::path& path);

/// Those of a packed model. A file that has none passes every check.
class Checksums {
 public:
  /// Throws unless each file's header matches. It points into the checkpoint.
  explicit Checksums(const Checkpoint& checkpoint);

  /// Reads the tensors, and throws at the first that has changed.
  void verify(const Tensor& tensor) const;
  void verify(const SafetensorsFile& shard) const;

 private:
  struct Entry {
    const SafetensorsFile* shard;
    std::string checksum;
  };

  std::map<const Tensor*, Entry> entries_;
};

}  // namespace nmgen
