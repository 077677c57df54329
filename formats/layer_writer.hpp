#pragma once

#include "formats/layer_pruning.hpp"
#include "formats/packed_format.hpp"
#include "formats/quantise.hpp"
#include "formats/safetensors_writer.hpp"

namespace nmgen {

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
