// A warp's 32×32 product on the tensor cores, of operands that its lanes make in registers.
#pragma once

#include "numbers/floats.cuh"
#include "ptx/mma.cuh"

namespace kernels {

/// In each step, lane 4g + t brings eight terms, which differ with t, for rows 4g to 4g + 3 and for those columns. It
/// holds the sums of those rows, at columns 8t to 8t + 7. Operands are split into bf16 parts, to be as accurate as T.
template <class T>
class WarpProduct {
  static constexpr int parts = is_same<T, bf16> ? 1 : is_same<T, fp16> ? 2 : 3;

 public:
  /// `left(row, term)` and `right(column, term)` count from this lane's first.
  template <class Left, class Right>
  void add(Left left, Right right) {
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      const Fragments rows(left, first), columns(right, first);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        multiply(sums_[i / 4][i % 4], rows.at[i / 4 * 2], rows.at[i / 4 * 2 + 1], columns.at[i % 4]);
    }
  }

  float operator()(int row, int column) const { return sums_[row / 2][column % 4][row % 2 * 2 + column / 4]; }

  /// Rounds the lane's sums of one row into `Length` values, from `first` on. Those past the end are left out.
  template <int Length, class Stored>
  void store(int row, Stored* to, int first) const {
    constexpr int at_once = smaller<int>(Length & -Length, sizeof(Words4) / sizeof(Stored));
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = (*this)(row, i);
#pragma unroll
    for (int i = 0; i < 8; i += at_once) {
      using Piece = Packed<Stored, at_once>;
      if (first + i < Length) *reinterpret_cast<Piece*>(to + first + i) = Piece::rounded(values + i);
    }
  }

 private:
  using Line = Words4[2];  ///< The parts of two pairs of terms.

  struct Fragments {
    template <class Operand>
    Fragments(Operand operand, int first) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int term = first + i % 2 * 2;
        at[i / 2][i % 2] = split_pair<parts>(operand(i / 2, term), operand(i / 2, term + 1));
      }
    }

    Line at[4];
  };

  /// The tensor cores truncate, so split operands start from zero, with their least parts.
  static void multiply(float* sums, const Line& upper, const Line& lower, const Line& column) {
    float fresh[4] = {};
#pragma unroll
    for (int rank = parts - 1; rank >= 0; --rank) {
#pragma unroll
      for (int i = 0; i <= rank; ++i) {
        const Words4 rows = {upper[0].at[i], lower[0].at[i], upper[1].at[i], lower[1].at[i]};
        ptx::mma<bf16>(parts > 1 ? fresh : sums, rows, column[0].at[rank - i], column[1].at[rank - i]);
      }
    }
    if constexpr (parts > 1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += fresh[i];
    }
  }

  float sums_[2][4][4] = {};
};

}  // namespace kernels
