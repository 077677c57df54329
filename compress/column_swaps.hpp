// The inner loop of the search for a permutation.
#pragma once

#include "formats/weight/packing.hpp"

namespace nmgen {

/// The sum of magnitudes in each band and column of some weights, rounded to a byte, column by column. Pruning only
/// compares scores of one band, so each band has an offset of its own, which spends the 256 levels on its differences.
class ColumnScores {
 public:
  /// Bands are padded with zeros to a multiple of this.
  static constexpr int lanes = 16;

  /// The weights are finite, and have the same k and pattern. Their bands follow each other.
  explicit ColumnScores(std::span<const DenseRows> weights);

  int64_t bands() const { return bands_; }
  std::span<const uint8_t> column(int64_t index) const { return std::span(scores_).subspan(index * bands_, bands_); }

 private:
  int64_t bands_;
  std::vector<uint8_t> scores_;
};

/// Swaps columns between the pattern's whole groups where that keeps a larger sum of scores. It stops when it finds no
/// more, or after about `budget` vector instructions. The result does not depend on the number of threads.
void swap_columns(const ColumnScores& scores, const Pattern& pattern, int64_t budget, Permutation& order);

}  // namespace nmgen
