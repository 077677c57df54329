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
    constexpr int across = scattered_columns / Weights::columns;
    // Past the weight's end the last atom comes again, in columns that no one stores.
    const auto step_of = [&](int own) { return smaller(tile_column / Weights::columns + own, Weights::steps - 1); };

    // An atom's place, masks and values each wait for the load before, so the atoms take those turns together.
    const u8* bytes[across];
    typename Weights::Atom atoms[across];
#pragma unroll
    for (int own = 0; own < across; ++own) bytes[own] = Weights::find_atom(weights, strip, step_of(own));
#pragma unroll
    for (int own = 0; own < across; ++own) Weights::prefetch_atom(weights, strip, step_of(own), lane);
#pragma unroll
    for (int own = 0; own < across; ++own) atoms[own] = Weights::read_at(bytes[own], 0, lane);
#pragma unroll
    for (int own = 0; own < across; ++own) {
      const auto fragments = Weights::decode_at(bytes[own], atoms[own]);
      const auto scales = Weights::block_scales(weights, strip * AtomLayout::rows + lane / 4 * 2, step_of(own));
#pragma unroll
      for (int word = 0; word < Weights::fragment_words; word += 2) {
#pragma unroll
        for (int i = 0; i < per_word; ++i) {
          const auto operand = [&](int second) {
            return Number<Operand>::in_word(fragments.values[word / 4].at[word % 4 + second], i) * scales.at[second];
          };
          visit(own * Weights::columns + (word / 2 * 4 + lane % 4) * per_word + i, {operand(0), operand(1)});
        }
      }
    }
  }
};

}  // namespace kernels
