// The names and metadata of a packed model, as docs/packed-format.md defines them.
#pragma once

#include <string>
#include <vector>

#include "formats/checkpoint.hpp"
#include "formats/weight_parts.hpp"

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

}  // namespace nmgen
