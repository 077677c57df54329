#pragma once

#include <cstdint>

#include "formats/packed_weight.hpp"

namespace nmgen {

/// Gives a quantised weight that has only its positions everything else, as `random_weight` describes it.
void add_random_codes(PackedWeight& weight, uint64_t seed);

}  // namespace nmgen
