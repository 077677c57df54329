// The arithmetic and the fragment layouts that mma and wgmma share.
#pragma once

#include <array>
#include <span>

#include "tests/emulator/instructions.cuh"

namespace nmgen::emulator {

template <class T>
using PerLane = std::array<T, kernels::warp_size>;

constexpr int size_of(Factor type) { return type == Factor::fp16 || type == Factor::bf16 ? 2 : 1; }

/// 16 rows of weights, gathered from a warp's fragments.
class WeightTile {
 public:
  static constexpr int rows = 16;
  static constexpr int row_bytes = 32;  ///< Stored, dense or sparse.
  static constexpr int tokens = 8;

  /// Eight tokens of x. Only `depth_bytes()` of each are read.
  using Activations = std::array<std::array<u8, 2 * row_bytes>, tokens>;

  explicit WeightTile(const PerLane<WeightFragment>& fragments);

  int value_bytes() const { return size_of(type_); }
  int depth_bytes() const { return sparse_ ? 2 * row_bytes : row_bytes; }

  /// Adds the product with `x` to each lane's four sums from `first_sum` on, bit for bit as Hopper does.
  void multiply(const Activations& x, const PerLane<void*>& sums, int first_sum) const;

 private:
  struct Term {
    float value;
    int exponent;
    int step;  ///< Along k.
  };

  std::span<const Term> terms_of(int row) const { return std::span(terms_[row]).first(row_bytes / value_bytes()); }

  template <Factor Type>
  void gather(const PerLane<WeightFragment>& fragments);
  template <Factor Type>
  void multiply_floats(const Activations& x, const PerLane<void*>& sums, int first_sum) const;
  void multiply_integers(const Activations& x, const PerLane<void*>& sums, int first_sum) const;

  bool sparse_;
  Factor type_;
  std::array<std::array<Term, row_bytes>, rows> terms_;
};

}  // namespace nmgen::emulator
