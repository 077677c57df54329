// A row's kept weights in a tile's columns, from layouts/bands.cuh. They are adjacent in the condensed matrix.
#pragma once

#include "linear/gradient/arguments.cuh"
#include "numbers/floats.cuh"
#include "ptx/memory.cuh"

namespace kernels {

/// The two lanes of a row take turns at its pieces of 16 bytes.
template <class Weights>
class ScatteredBands : public Weights {
  using Operand = typename Weights::Operand;
  static constexpr BandLayout bands() { return Weights::bands(); }
  static constexpr int grain = bands().grain_columns;
  static constexpr int group_columns = bands().group * grain;
  static constexpr int group_values = bands().keep * grain;
  static constexpr int per_word = 4 / sizeof(Operand);
  static constexpr int piece_values = 4 * per_word;
  static constexpr int atom_pieces = Weights::columns / piece_values;

  static constexpr int most_values = spans_in_tile(group_columns) * group_values;
  static constexpr bool skips_values = most_values > scattered_columns;  ///< Groups reach far past a tile.
  static constexpr bool starts_at_piece =
      grain % piece_values == 0 || (scattered_columns % group_columns == 0 && most_values % piece_values == 0);
  static constexpr int pieces =
      ceil_div(smaller(most_values, scattered_columns) + (starts_at_piece ? 0 : piece_values - 1), piece_values);

 public:
  template <class Visit>
  static void scatter(const u8* weights, int row, int tile_column, int half, Visit visit) {
    const int* entries = Weights::entries(weights, row);
    const u32 first_piece = first_value(entries, tile_column) / piece_values;
#pragma unroll
    for (int turn = 0; turn < ceil_div(pieces, 2); ++turn) {
      const u32 piece = smaller<u32>(first_piece + 2 * turn + half, Weights::steps * atom_pieces - 1);
      const int* own = entries + piece * (piece_values / Weights::entry_columns);
      // Loads do not overlap across a branch, so there are few.
      if (skips_values && turn % 4 == 0 && *own >= tile_column + scattered_columns) return;
      const u8* atom = weights + Weights::atom_offset(row / AtomLayout::rows, piece / atom_pieces);
      const u32 bit = Weights::layout().value_bit(row & (AtomLayout::rows - 1), piece % atom_pieces * piece_values);
      const Words4 values = ptx::stream_weights(reinterpret_cast<const Words4*>(atom + bit / 8));
      Words4 four = {};
#pragma unroll
      for (int i = 0; i < piece_values; ++i) {
        if (Weights::entry_columns == 1 && i % 4 == 0) four = ptx::read_index(reinterpret_cast<const Words4*>(own + i));
        visit((Weights::entry_columns == 1 ? four.at[i % 4] : *own + i) - tile_column,
              Number<Operand>::in_word(values.at[i / per_word], i % per_word));
      }
    }
  }

 private:
  static u32 first_value(const int* entries, int tile_column) {
    const u32 of_group = smaller<u32>(tile_column, bands().k - 1) / group_columns * group_values;
    u32 first = of_group;
#pragma unroll
    for (int i = 0; i < (skips_values ? bands().keep : 0); ++i) {
      first += smaller(larger(tile_column - entries[(of_group + i * grain) / Weights::entry_columns], 0), grain);
    }
    return first;
  }
};

}  // namespace kernels
