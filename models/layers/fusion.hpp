// Which of a model's layers run as one kernel. The commands and the Python package both ask here.
#pragma once

#include "models/architectures/architectures.hpp"
#include "models/checkpoint/config.hpp"

namespace nmgen {

/// From its name in transformers. It is `none` if no kernel has it.
Activation activation_named(std::string_view name);

/// Joins the layers of a block that read the same x: query, key and value, and gate and up. They stay apart unless
/// they differ in nothing but n. Where the architecture is known, an activation moves into the layer before it.
///
/// Only a layer's name says what it reads. So without `fuse`, nothing is joined in an architecture that is not known.
std::vector<ModelLayer> fuse_layers(const std::vector<ModelLayer>& layers, const ConfigTexts& config,
                                    std::optional<bool> fuse);

/// What vLLM's plug-in applies in a fused layer's kernel. It sees the model's code, so any architecture may be gated.
Epilogue served_epilogue(const ModelLayer& layer, const ConfigTexts& config);

/// The layers that are searched for one permutation: a gate with its up projection if they are alike, so that they can
/// run as one kernel, and any other alone. Each info has the pattern to prune to.
std::vector<std::vector<std::string>> permutation_sharers(const std::vector<ModelLayer>& pruned);

}  // namespace nmgen
