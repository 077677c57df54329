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

bool is_packed(const SafetensorsFile& file);
bool is_packed(const Checkpoint& checkpoint);

/// A packed file's metadata, with room for the checksums of `tensors`.
Metadata with_blank_checksums(Metadata metadata, std::span<const TensorInfo> tensors);

/// Fills that room. Call it after the last tensor is written.
void fill_checksums(const SafetensorsWriter& writer);

/// Writes a packed file that has no checksums again, with them. Any other file is left alone.
void add_checksums(const std::filesystem::path& path);

/// For each tensor, the checksum that the file lists. Throws unless the rest of its header matches. It is empty for a
/// file that has none.
std::map<const Tensor*, std::string> listed_checksums(const SafetensorsFile& shard);

/// Reads the tensor, and throws if it has changed.
void verify_checksum(const SafetensorsFile& shard, const Tensor& tensor, const std::string& checksum);

}  // namespace nmgen
