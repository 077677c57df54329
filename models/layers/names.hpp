// What a name such as `model.layers.0.mlp.up_proj` says about a layer.
#pragma once

#include <string>
#include <string_view>

namespace nmgen {

/// The name that the up projection of a gated MLP would have, if this is its gate's. Otherwise it is empty.
std::string up_projection_of(std::string_view gate);

/// What the matrix is, as in "an embedding". Empty for an ordinary linear layer.
std::string_view special_role(std::string_view name);

}  // namespace nmgen
