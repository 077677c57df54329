// Parts of a weight, and several weights as the rows of one. No value changes.
#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// From `first` up to, but not including, `end`.
struct IndexRange {
  int64_t first = 0;
  int64_t end = 0;
};

/// Part of a weight, under the same pattern and quant. Throws unless the rows start at a sparsity block and the columns
/// at a group, and both at a block or group of scales. The columns of a quantised weight also end at a group of the
/// pattern. A part of an unstructured weight gets a denser pattern if it needs one.
PackedWeight slice_weight(const PackedWeight& weight, IndexRange rows, IndexRange columns);

/// What one GPU holds of a weight, which `slice_weight` can take.
struct WeightShard {
  IndexRange rows;
  IndexRange columns;
  int64_t first_used_row = 0;  ///< Those before it are there only for their block.
};

/// The least that covers these rows and columns. Further columns must meet zeros. A weight with a permutation or group
/// ids cannot give some of its columns, so it gives the same share of its rows, which need the whole of x.
WeightShard covering_shard(const WeightInfo& info, IndexRange rows, IndexRange columns);

/// A scale for the whole tensor becomes one for each row, so that the weight can be stacked with others.
PackedWeight with_row_scales(PackedWeight weight);

/// Why the rows of `second` cannot follow those of `first` in one weight, or nothing. What all rows share, such as a
/// permutation, must be the same in both, and `gated` asks for the same n and bias too. The layers may lack their
/// bytes.
std::string stacking_obstacle(const PackedLayer& first, const PackedLayer& second, bool gated,
                              std::string_view first_name = {}, std::string_view second_name = {});

/// Nothing if there is an obstacle. Unstructured weights take the densest of their patterns.
std::optional<PackedWeight> stack_weights(std::span<const PackedWeight> weights);

/// A layer with no bias gets zeros, if another has one.
SharedBytes stack_biases(std::span<const PackedLayer> layers);

/// The rows of the layer `gate`, and then those of `up`. Scales for a whole tensor become one for each row. Throws at
/// any other obstacle.
PackedLayer stack_layers(PackedLayer first, PackedLayer second, std::string_view gate, std::string_view up);

/// One of the weights that were stacked: `n` rows from `first`. It does not keep the whole alive.
PackedWeight unstack_weight(const PackedWeight& whole, int64_t first, int64_t n);

}  // namespace nmgen
