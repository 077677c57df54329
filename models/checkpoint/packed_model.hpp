// A packed model, as docs/packed-format.md defines it: its metadata, its checksums and its reader.
#pragma once

#include "formats/weight/packed_weight.hpp"
#include "models/checkpoint/checkpoint.hpp"

namespace nmgen {

/// What a packed file says of one layer.
struct LayerRecord {
  std::string tensor;  ///< The name of the dense weight that it replaces.
  WeightInfo info;
  std::string bias;          ///< The name of its bias, or nothing.
  bool transposed = false;   ///< The dense weight was stored as [k, n].
  std::string stack = {};    ///< For one expert's layer: the dense tensor that held all the experts, if one did.
  bool interleaved = false;  ///< The rows of gate and up alternated there.

  /// With their whole names.
  std::vector<WeightPart> parts() const;
  TensorInfo dense() const;

  bool operator==(const LayerRecord&) const = default;
};

/// By the name of each stack of experts: the layers of each expert, with a gate first.
using Stacks = std::map<std::string, std::vector<std::vector<LayerRecord>>>;

/// Throws unless each is whole.
Stacks stacks_among(const std::vector<LayerRecord>& layers);

/// The metadata of one packed file.
struct PackedHeader {
  std::vector<LayerRecord> layers;
  Metadata source_metadata;
};

Metadata to_metadata(const PackedHeader& header);

bool is_packed(const Checkpoint& checkpoint);

/// A packed file's metadata, with room for the checksums of `tensors`.
Metadata with_blank_checksums(Metadata metadata, std::span<const TensorInfo> tensors);

/// Fills that room. Call it after the last tensor is written.
void fill_checksums(const SafetensorsWriter& writer);

/// Writes a packed file that has no checksums again, with them. Any other file is left alone.
void add_checksums(const std::filesystem::path& path);

struct PackedShard {
  const SafetensorsFile* file;
  PackedHeader header;  ///< Its layers are those whose values the file has.
  std::map<const Tensor*, std::string> checksums;
  std::vector<const Tensor*> ordinary = {};  ///< The tensors that belong to no packed weight.
};

/// Reads the file or folder that `nmgen pack` wrote. Safe to use from several threads.
class PackedReader {
 public:
  /// Throws unless every layer's tensors, the bias too, are there with the right types and shapes.
  explicit PackedReader(Checkpoint checkpoint);
  explicit PackedReader(const std::filesystem::path& path) : PackedReader(Checkpoint(path)) {}

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const std::vector<PackedShard>& shards() const { return shards_; }

  /// The packed layers, as in `model.layers.0.mlp.up_proj`, with numbers in their natural order.
  std::vector<std::string> layer_names() const;

  const Stacks& stacks() const { return stacks_; }

  WeightInfo info(std::string_view name) const { return record(name).info; }

  /// Its checksums, metadata, scales and codes are checked, so that a damaged file cannot reach a kernel.
  PackedLayer layer(std::string_view name) const;

  /// The same with no bias.
  PackedWeight verified_weight(std::string_view name) const;

  /// The same, for a shard that `verify` has read already.
  PackedWeight weight(std::string_view name) const;

  /// Throws at the first tensor that does not match its checksum.
  void verify(const PackedShard& shard) const;

  /// With `keeps_pages` its bytes stay in memory, for a caller that will read them.
  void verify(const Tensor& tensor, bool keeps_pages = false) const;

 private:
  const LayerRecord& record(std::string_view name) const;

  Checkpoint checkpoint_;
  std::vector<PackedShard> shards_;
  std::map<std::string, LayerRecord, std::less<>> records_;
  Stacks stacks_;
};

}  // namespace nmgen
