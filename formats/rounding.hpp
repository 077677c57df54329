// How rounding to nearest chooses scales, zero points and codes.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "formats/codes.hpp"

namespace nmgen {

/// The extremes of some weights and of zero, which must always be a code.
struct ValueRange {
  float lowest = 0;
  float highest = 0;

  void include(const ValueRange& other) {
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
  }
  float largest_magnitude() const { return std::max(std::abs(lowest), highest); }
};

/// Sets a row of `scalings` to cover the weights of `ranges`. Each scale is exact in its type, and is infinite where
/// that type has none large enough.
void choose_scalings(const Quant& quant, std::span<const ValueRange> ranges, std::span<Scaling> scalings);

/// The code that decodes nearest to `value`, and to no magnitude above `limit`.
int nearest_code(const Quant& quant, const Scaling& scaling, CodeRange allowed, double value, double limit);

}  // namespace nmgen
