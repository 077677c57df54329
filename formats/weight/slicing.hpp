// Parts of a weight, and several weights as the rows of one. No value changes.
#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// From `first` up to, but not including, `end`.
struct IndexRange {
  int64_t first = 0;
  int64_t end = 0;
};

/// Part of a weight, under the same pattern and quant. Throws unless the rows start at a grain and the columns at a
/// group, and both at a block or group of scales. The columns of a quantised weight also end at a group of the pattern.
PackedWeight slice_weight(const PackedWeight& weight, IndexRange rows, IndexRange columns);

/// Nothing unless they differ only in their rows: a permutation, group ids or a single scale must be the same in all.
std::optional<PackedWeight> stack_weights(std::span<const PackedWeight> weights);

/// One of the weights that were stacked: `n` rows from `first`. It does not keep the whole alive.
PackedWeight unstack_weight(const PackedWeight& whole, int64_t first, int64_t n);

}  // namespace nmgen
