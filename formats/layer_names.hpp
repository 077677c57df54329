// What a name such as `model.layers.0.mlp.up_proj` says about a layer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace nmgen {

/// The tensor's name without `.weight`.
std::string layer_name_of(std::string_view tensor);

/// The parts between the dots.
std::vector<std::string_view> name_parts(std::string_view name);

bool is_number(std::string_view part);

/// Puts `layers.2` before `layers.10`.
bool natural_less(const std::string& a, const std::string& b);

/// A model's blocks are a numbered list.
bool is_inside_block(std::string_view name);

/// The name that the up projection of a gated MLP would have, if this is its gate's. Otherwise it is empty.
std::string up_projection_of(std::string_view gate);

/// What the matrix is, as in "an embedding". Empty for an ordinary linear layer.
std::string_view special_role(std::string_view name);

}  // namespace nmgen
