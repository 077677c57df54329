// A permuted weight is stored with its columns in another order than the caller's, and its pattern and its groups of
// scales hold for that order.
#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// For each stored column, the caller's. Empty for a weight that is not permuted.
using Permutation = std::vector<int32_t>;

Permutation identity_permutation(int64_t size);

Permutation permutation_of(const PackedWeight& weight);

inline int64_t callers_column(const PackedWeight& weight, int64_t stored) {
  return weight.info.permuted ? load<int32_t>(weight.permutation.bytes.data(), stored) : stored;
}

/// Says where the columns of `stored` came from, and moves none.
PackedWeight with_permutation(PackedWeight stored, const Permutation& permutation);

/// Throws for the quants that name columns of x themselves.
void require_permutable(const Quant& quant);

}  // namespace nmgen
