// Moves one row's codes between the portable form and a strip of coded atoms.
#pragma once

#include <span>
#include <vector>

#include "formats/weight/packed_weight.hpp"
#include "layouts/atoms.cuh"

namespace nmgen {

class CodedAtoms {
 public:
  /// Where `columns` is not empty, the atoms' column c is the weight's `columns[c]`.
  CodedAtoms(const WeightInfo& info, std::span<const int32_t> columns);

  /// The strip must start as zeros. Places past the row's end get `padding`.
  void write(std::byte* strip, int row, const std::byte* values, int padding) const;

  /// `values` must start as zeros.
  void read(const std::byte* strip, int row, std::byte* values) const;

 private:
  int64_t portable_index(int64_t index) const { return columns_.empty() ? index : columns_[index]; }

  kernels::AtomLayout layout_;
  int64_t values_;
  std::span<const int32_t> columns_;
  bool has_signs_apart_;
  unsigned flipped_;       ///< Flipping the top bit of two's complement adds half the range.
  std::vector<int> bits_;  ///< [row, value] of an atom.
};

}  // namespace nmgen
