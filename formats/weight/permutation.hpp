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

/// Row-major values of `dtype`, with their columns moved from the caller's order to the stored one.
std::vector<std::byte> permute_columns(std::span<const std::byte> rows, DType dtype, const Permutation& permutation);

/// The same the other way, in place, for one row.
void restore_columns(std::span<std::byte> row, const PackedWeight& weight);

/// Throws for the quants that name columns of x themselves.
void require_permutable(const Quant& quant);

/// Throws, naming `name`, unless a permuted weight names each column once.
void check_permutation(const PackedWeight& weight, std::string_view name);

}  // namespace nmgen
