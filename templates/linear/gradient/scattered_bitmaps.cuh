// The weights of a strip in a tile's columns, from layouts/bitmaps.cuh. A warp expands whole atoms, as it does for the
// forward product, since one lane alone cannot find a row's values.
#pragma once

#include "linear/gradient/arguments.cuh"
#include "numbers/floats.cuh"
#include "numbers/fp8.cuh"
#include "numbers/int8.cuh"

namespace kernels {

template <class Weights>
struct ScatteredBitmaps : Weights {
  /// Calls `visit(column, operands)` for the weights that a lane has of row `lane / 4 · 2` and the next, zeros too.
  template <class Visit>
  static void scatter_strip(const u8* weights, int strip, int tile_column, int lane, Visit visit) {
    using Operand = typename Weights::Operand;
    constexpr int per_word = 4 / sizeof(Operand);
#pragma unroll
    for (int first = 0; first < scattered_columns; first += Weights::columns) {
      const int step = smaller((tile_column + first) / Weights::columns, Weights::steps - 1);
      Weights::prefetch_atom(weights, strip, step, lane);
    }
#pragma unroll 1
    for (int first = 0; first < scattered_columns; first += Weights::columns) {
      const int step = (tile_column + first) / Weights::columns;
      if (step >= Weights::steps) return;
      const u8* atom = Weights::find_atom(weights, strip, step);
      const auto fragments = Weights::decode_at(atom, Weights::read_at(atom, 0, lane));
      const auto scales = Weights::block_scales(weights, strip * AtomLayout::rows + lane / 4 * 2, step);
#pragma unroll
      for (int word = 0; word < Weights::fragment_words; word += 2) {
#pragma unroll
        for (int i = 0; i < per_word; ++i) {
          const auto operand = [&](int second) {
            return Number<Operand>::in_word(fragments.values[word / 4].at[word % 4 + second], i) * scales.at[second];
          };
          visit(first + (word / 2 * 4 + lane % 4) * per_word + i, {operand(0), operand(1)});
        }
      }
    }
  }
};

}  // namespace kernels
