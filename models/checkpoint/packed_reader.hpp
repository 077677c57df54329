#pragma once

#include "models/checkpoint/packed_format.hpp"

namespace nmgen {

struct PackedShard {
  const SafetensorsFile* file;
  PackedHeader header;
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

  WeightInfo info(std::string_view name) const { return record(name).info; }

  /// Its checksums, metadata, scales and codes are checked, so that a damaged file cannot reach a kernel.
  PackedLayer layer(std::string_view name) const;

  /// The same with no bias, and for a shard that `verify` has read already.
  PackedWeight weight(std::string_view name) const;

  /// Throws at the first tensor that does not match its checksum.
  void verify(const PackedShard& shard) const;

 private:
  const LayerRecord& record(std::string_view name) const;
  void verify(const Tensor& tensor) const;

  Checkpoint checkpoint_;
  std::vector<PackedShard> shards_;
  std::map<std::string, LayerRecord, std::less<>> records_;
};

}  // namespace nmgen
