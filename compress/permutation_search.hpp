// Looks for an order of the input channels in which pruning keeps more.
#pragma once

#include "formats/weight/packing.hpp"

namespace nmgen {

/// The fraction of a weight's sum of magnitudes that pruning keeps.
struct KeptMagnitude {
  double unpermuted = 1;
  double permuted = 1;
};

struct FoundPermutation {
  Permutation permutation;          ///< Empty if none was found that keeps more.
  std::vector<KeptMagnitude> kept;  ///< Of each weight.
};

/// One order for all of `weights`, which have the same k and the pattern to prune to. The work is proportional to
/// their size, and the same weights always give the same result. Throws at a NaN or an infinity.
FoundPermutation search_permutation(std::span<const DenseRows> weights);

}  // namespace nmgen
