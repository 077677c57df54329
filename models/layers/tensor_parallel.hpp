// How vLLM, like Megatron-LM, divides a model's layers between GPUs.
#pragma once

#include "models/architectures/architectures.hpp"
#include "models/checkpoint/config.hpp"

namespace nmgen {

/// What GPU `rank` holds of a layer, before it is fused. One that ends a block is split by its inputs, and one that
/// begins a block by its outputs. A layer whose name says neither is split each way that it can be.
std::vector<ModelLayer> parts_on_gpu(const ModelLayer& layer, const AttentionSizes& attention, int rank, int gpus);

}  // namespace nmgen
