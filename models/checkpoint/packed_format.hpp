// The names, metadata and checksums of a packed model, as docs/packed-format.md defines them.
#pragma once

#include "formats/weight/packed_weight.hpp"
#include "models/checkpoint/checkpoint.hpp"

namespace nmgen {

constexpr int packed_format_version = 1;

constexpr const char* packed_layers_key = "nmgen.layers";
constexpr const char* packed_source_key = "nmgen.source_metadata";

/// What a packed file says of one layer.
struct LayerRecord {
  std::string tensor;  ///< The name of the dense weight that it replaces.
  WeightInfo info;
  std::string bias;         ///< The name of its bias, or nothing.
  bool transposed = false;  ///< The dense weight was stored as [k, n].

  /// With their whole names.
  std::vector<WeightPart> parts() const;
  TensorInfo dense() const;
};

/// The metadata of one packed file.
struct PackedHeader {
  std::vector<LayerRecord> layers;
  Metadata source_metadata;
};

Metadata to_metadata(const PackedHeader& header);

/// Throws if the file is not packed, is of a newer version, or has a layer with a field that this version lacks.
PackedHeader read_packed_header(const SafetensorsFile& file);

/// The shard's tensors that belong to no packed weight.
std::vector<const Tensor*> ordinary_tensors(const SafetensorsFile& shard, const PackedHeader& header);

bool is_packed(const SafetensorsFile& file);
bool is_packed(const Checkpoint& checkpoint);

/// The layer's weight in the mapped files, whose contents are yet to be checked. Throws unless its tensors, the bias
/// too, are there with the right types and shapes.
PackedWeight find_packed_weight(const Checkpoint& checkpoint, const LayerRecord& record);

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
