#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

constexpr int64_t max_config_layers = 100'000;

/// A linear layer, under the name that it has in the model's checkpoint.
struct ConfigLayer {
  std::string name;
  Shape shape;
};

/// Throws for an architecture that is not known.
std::vector<ConfigLayer> config_layers(const std::filesystem::path& path);

}  // namespace nmgen
