#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// A weight that keeps random blocks, with random values of about 1/sqrt(values_per_row). The same seed gives the same
/// one. A quantised one uses every allowed code and zero point, and a static scale that suits x of variance 1.
PackedWeight random_weight(const WeightInfo& info, uint64_t seed);

}  // namespace nmgen
