#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// Reads the file or folder that `nmgen pack` wrote. Cheap to copy, and safe to use from several threads.
class PackedReader {
 public:
  explicit PackedReader(const std::filesystem::path& path);

  /// The packed layers, as in `model.layers.0.mlp.up_proj`, with numbers in their natural order.
  std::vector<std::string> layer_names() const;

  WeightInfo info(std::string_view name) const;

  /// Its checksums, positions, scales and codes are checked, so that a damaged file cannot reach a kernel.
  PackedLayer layer(std::string_view name) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace nmgen
