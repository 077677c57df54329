#pragma once

#include "formats/layer_selection.hpp"
#include "formats/pack_model.hpp"
#include "formats/safetensors_writer.hpp"

namespace nmgen {

/// Prunes, packs, converts and quantises a layer, and writes its tensors. Returns what quantising lost, as a fraction
/// of the weight in the Frobenius norm.
double write_layer(const SourceLayer& layer, const PackOptions& options, const SafetensorsWriter& writer);

}  // namespace nmgen
