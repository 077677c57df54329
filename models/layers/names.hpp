// What a name such as `model.layers.0.mlp.up_proj` says about a layer.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nmgen {

/// What the matrix is, as in "an embedding". Empty for an ordinary linear layer.
std::string_view special_role(std::string_view name);

/// With `*` for each number.
std::string without_numbers(std::string_view name);

/// `name`, with `*` for each part that differs in `other`, which has as many.
std::string common_name(std::string_view name, std::string_view other);

/// The layers of a block that read the same x, if their names are to be trusted.
struct Fusion {
  std::string name;
  std::vector<std::string> members;
  bool is_gate_and_up = false;
  bool shares_permutation = false;
};

/// The one that has this layer, with whole names.
std::optional<Fusion> fusion_with(std::string_view layer);

/// Empty unless this is a gate that shares its permutation.
std::string up_projection_of(std::string_view gate);

// Megatron-LM splits the layers that begin a block by their outputs, and those that end one by their inputs.
bool begins_block(std::string_view layer);
bool ends_block(std::string_view layer);

/// Latent attention's first projections, and its indexer, are whole on every GPU.
bool is_replicated(std::string_view layer);

}  // namespace nmgen
