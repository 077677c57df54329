#pragma once

#include "models/layers/survey.hpp"

namespace nmgen {

/// What one of `gpus` holds of each layer, split as in Megatron-LM: those that end a block by their inputs, and those
/// that begin one by their outputs. A layer whose name says neither is split each way that it can be.
std::vector<LayerKind> tensor_parallel_parts(const std::vector<LayerKind>& layers, int gpus);

}  // namespace nmgen
