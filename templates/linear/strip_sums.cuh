// The sums that the tensor cores leave in a warp for one strip of 16 rows: four in each lane for every eight tokens.
#pragma once

#include "linear/epilogue.cuh"

namespace kernels {

/// The first of a lane's two rows, and the first of its tokens.
constexpr int lane_row(int lane) { return lane / 4 * 2; }
constexpr int lane_token(int lane) { return lane % 4 * 2; }

/// Each of `part`, times the scale of its row.
template <int Count>
void add_scaled(float* sums, const float (&part)[Count], Vector<float, 2> scales) {
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] += part[i] * scales.at[i % 4 / 2];
}

/// A lane's sums as the epilogue takes them.
template <int Tokens>
struct StripSums {
  static constexpr int count = Tokens / 4;

  /// How far the token of `pairs[i]` is from the lane's first.
  static constexpr int token_offset(int i) { return i / 2 * 8 + i % 2; }

  template <class Sum>
  static Vector<Sum, 2> pair_of(const Sum (&sums)[Tokens / 2], int i) {
    return {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
  }

  template <class Sum>
  explicit StripSums(const Sum (&sums)[Tokens / 2]) {
#pragma unroll
    for (int i = 0; i < count; ++i) pairs[i] = as_floats(pair_of(sums, i));
  }

  SumPair pairs[count];
};

}  // namespace kernels
