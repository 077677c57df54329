// How `pack` prunes and writes each layer.
#pragma once

#include "compress/quantise.hpp"
#include "models/checkpoint/packed_format.hpp"
#include "models/pack/pack_model.hpp"

namespace nmgen {

struct LayerPruning {
  Pattern pattern;  ///< `dense` removes nothing.
  Permutation permutation;
  std::optional<KeptMagnitude> kept;  ///< If a permutation was searched for.
};

/// By the name of every layer.
using ModelPruning = std::map<std::string, LayerPruning>;

/// Applies the rules and any search, and makes the layers' infos say how they will be stored. A gate and its up
/// projection share one permutation, so that they can run as one layer.
ModelPruning plan_pruning(std::vector<SourceLayer>& layers, const PackOptions& options, const Progress& progress);

struct LayerLosses {
  PruneLoss pruning;
  QuantLoss quantising;  ///< Of the weight that pruning left.
};

LayerRecord record_of(const SourceLayer& layer);

/// Permutes, prunes, packs, converts and quantises a layer, and writes its tensors.
LayerLosses write_layer(const SourceLayer& layer, const LayerPruning& pruning, std::optional<float> input_scale,
                        const SafetensorsWriter& writer);

/// The same in memory, with no pruning.
PackedWeight pack_layer(const SourceLayer& layer);

}  // namespace nmgen
