// Pruning by magnitude, and what it takes from a weight.
#pragma once

#include "formats/weight/packing.hpp"

namespace nmgen {

/// Chooses the grains with the largest sum of magnitudes, and the first of equals. Throws at a NaN.
void largest_grains(const DenseRows& band, std::span<GrainMask> groups);

/// Packs the grains with the largest sum of magnitudes in each group, and the first of equals. Throws at a NaN.
PackedWeight prune_weight(std::span<const std::byte> dense, const WeightInfo& info, std::string_view name);

/// Of one weight, or of several.
struct PruneLoss {
  /// From this error on, a model's answers cannot be taken to stay the same. Pruning by magnitude to 2:4 gives 0.35.
  static constexpr double large_error = 0.05;

  int64_t non_zeros = 0;  ///< Before pruning.
  int64_t removed = 0;
  double weight_squares = 0;  ///< Of the finite weights.
  double removed_squares = 0;

  /// `kept` has those of `values` that stay, in any order and among any number of zeros.
  static PruneLoss between(std::span<const std::byte> values, std::span<const std::byte> kept, DType dtype);

  void add(const PruneLoss& other);

  /// Of the weights that were not zero.
  double share_removed() const;

  /// Relative to the weight, in the Frobenius norm.
  double error() const;

  bool is_large() const { return error() >= large_error; }
};

}  // namespace nmgen
