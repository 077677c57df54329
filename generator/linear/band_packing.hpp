// Moves the positions of a weight in bands between the portable form and its layout's table.
#pragma once

#include <span>

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

void write_band_table(const PackedWeight& weight, std::span<std::byte> layout);

/// The portable positions.
SharedBytes read_band_table(std::span<const std::byte> layout, const WeightInfo& info);

}  // namespace nmgen
