// Wᵀ as fragments for the tensor cores. Its rows keep no pattern, so they are dense, and are made in registers.
//
// A warp owns 32 columns of W, and takes a slice of 16 rows at a time. Lane 4g + t holds the four columns from 4g,
// which are one group of 2:4, so no lane needs another's values:
//
//                       column 4g     4g + 1      4g + 2      4g + 3
//   rows 2t, 2t + 1     | word 0    | word 1    | word 0    | word 1    |
//   rows 2t + 8, 2t + 9 | word 2    | word 3    | word 2    | word 3    |
//                       |      fragment 0       |      fragment 1       |
//
// A layout that gives `Access::transposed` has a class like TransposedScalars that reads a slice from shared memory:
// from an atom of its first strip, which that of the next strip follows.
#pragma once

#include "linear/gradient/arguments.cuh"
#include "linear/scaling.cuh"
#include "numbers/floats.cuh"

namespace kernels {

struct TransposedSlice {
  Words4 fragments[2];

  /// The lane's word for one of its columns, and its first or second pair of rows.
  u32& word(int column, int half) { return fragments[column / 2].at[2 * half + column % 2]; }
};

/// How far each of a lane's four rows lies from row `2t · row_step` of the slice.
template <class Config>
constexpr int row_offset(int half, int second) {
  return (8 * half + second) * Config::row_step + Config::row_parity;
}

/// For any layout. It asks for one weight at a time, from device memory.
template <class Config>
class TransposedScalars {
  using Weights = typename Config::Weights;
  using Scaling = typename Weights::Scaling;
  static_assert(ScalarWeights<Weights>);

 public:
  /// `column` is the lane's first. Those past k repeat others, and are never stored.
  TransposedScalars(const GradientArguments& call, int column, int lane)
      : weights_(call.weights),
        last_strip_((call.end_row - 1) / 16),
        four_(smaller(column, Config::k - 1) / 4),
        row_(lane % 4 * 2 * Config::row_step) {}

  /// Steps and their slices are taken in order.
  TransposedSlice slice(const u8* /*atom*/, int step_row, int index) const {
    const int first_row = step_row + index * gradient_slice * Config::row_step;
    TransposedSlice slice;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4;
      const int strip = smaller(first_row / 16 + row_offset<Config>(half, 0) / 16, last_strip_);  // Each is whole.
      const int column = joined<4>(four_, i % 4);
      const auto row = [&](int second) { return joined<16>(strip, row_ + row_offset<Config>(half, second)); };
      const auto pair = read_pair(strip, row(0), row(1), Config::k % 4 == 0 ? column : smaller(column, Config::k - 1));
      const auto weight = [&](int second) {
        return Scaling::weight_of(pair.at[second], Scaling::row_scale(weights_, row(second)));
      };
      slice.word(i % 4, half) = ptx::round_to_pair<typename Config::Value>(weight(0), weight(1));
    }
    return slice;
  }

 private:
  /// Shows the compiler which weights are neighbours, so that they share the work of finding them.
  template <int Size>
  static int joined(int run, int place) {
    return (run & (0x7fffffff / Size)) * Size | (place & (Size - 1));
  }

  Vector<float, 2> read_pair(int strip, int first_row, int second_row, int column) const {
    if constexpr (requires { typename Weights::Condensed; }) {  // One search serves all the rows of a band.
      const int own = Weights::condensed_column(weights_, joined<16>(strip, 0), column);
      const float first = Weights::Condensed::weight(weights_, first_row, larger(own, 0));
      const float second = Weights::Condensed::weight(weights_, second_row, larger(own, 0));
      return {own < 0 ? 0 : first, own < 0 ? 0 : second};
    } else {
      return {Weights::weight(weights_, first_row, column), Weights::weight(weights_, second_row, column)};
    }
  }

  const u8* weights_;
  int last_strip_;
  int four_;
  int row_;
};

}  // namespace kernels
