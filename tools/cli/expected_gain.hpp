#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "models/layers/survey.hpp"

namespace nmgen {

/// One batch that memory limits, and one that arithmetic does.
constexpr std::array<int64_t, 2> estimated_batches = {1, 1024};

/// For each of those batches, how many times as fast as a dense layer of its dtype a layer should be.
using SpeedUps = std::array<double, estimated_batches.size()>;

/// Of each layer, on an H100, by the cost model.
std::vector<SpeedUps> expected_speed_ups(std::span<const LayerKind> layers);

}  // namespace nmgen
