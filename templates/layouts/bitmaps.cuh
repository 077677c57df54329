// Unstructured weights of 8 or 16 bits, as dense atoms (layouts/atoms.cuh) without their zeros. An atom is as long as
// its values need, so the bytes do not depend on how those are spread, and a table says where each atom starts.
//
//   | table | step 0 of slab 0 | step 1 of slab 0 | ... | room that is not needed |
//
//   step   | four int32: how far each atom is from here | the atoms of the slab's four strips |
//   atom   | a mask of lanes 0..31 | any second mask | the dense atom's scales | values | up to a multiple of 16 |
//
// The table has an int32 for each atom, and one for where another would be. It counts pieces of 16 bytes from its own
// start. A slab's step is one copy for TMA, which is slow to start each. Strips past the last have atoms of no length,
// and share the first strip's distance.
//
// A mask has a bit for each of 32 values that a lane holds of the dense atom. The values that are not zero follow in
// runs: those of the first 8 bytes of lane 0, of lane 1 and so on, and then of each lane's next 8 bytes. So what the
// lanes read at one time lies together, and seldom in one bank.
#pragma once

#include "layouts/atoms.cuh"

namespace kernels {

struct BitmapLayout {
  static constexpr int piece_bytes = 16;
  static constexpr int run_bytes = 8;
  static constexpr int slab_strips = 4;

  /// Lanes read a few bytes past the values, and a copy may bring the distances too.
  static constexpr int margin_bytes = 32;

  AtomLayout dense;
  u32 zero = 0;  ///< As a dense atom stores it.

  /// In the table.
  constexpr int atom_index(u32 strip, int step) const {
    return (strip / slab_strips * dense.steps() + step) * slab_strips + strip % slab_strips;
  }

  constexpr int value_bytes() const { return dense.value_bits / 8; }
  constexpr int run_values() const { return run_bytes / value_bytes(); }
  constexpr int masks() const { return dense.values_per_row() * AtomLayout::rows / warp_size / 32; }
  constexpr int mask_offset(int lane, int mask) const { return (mask * warp_size + lane) * 4; }
  constexpr int scales_offset() const { return mask_offset(0, masks()); }
  constexpr int scale_bytes() const { return dense.atom_bytes() - dense.value_bytes(); }
  constexpr int values_offset() const { return scales_offset() + scale_bytes(); }

  /// That any atom fits in, in shared memory.
  constexpr int slot_bytes() const { return values_offset() + dense.value_bytes() + margin_bytes; }

  /// Of a lane's value in its mask. The two halves of four values lie four bits apart.
  static constexpr int bit_of(int value) { return (value & 25) | (value & 2) << 1 | (value & 4) >> 1; }

  /// The bits of the values before it. It may be 32.
  static constexpr u32 bits_before(int value) {
    const u64 in_byte = 0x7f3f'3733'1303'0100 >> value % 8 * 8 & 0xff;
    return static_cast<u32>(((in_byte + 1) << value / 8 * 8) - 1);
  }

  /// Where a dense atom has one of a lane's words of values.
  constexpr int dense_offset(int lane, int word) const {
    return dense.is_coded() ? dense.stored_word_offset(lane, word) : dense.matrix_offset(word / 4, word % 4) + 4 * lane;
  }

  /// Which of its lane's values a weight of an atom is.
  constexpr int value_of(int row, int column) const {
    const int per_word = 32 / dense.operand_bits;
    const int pair = column / per_word / 4;  // Of words, one for each of the lane's rows.
    return dense.is_coded() ? 4 * pair + column % 2 * 2 + row % 2 : (2 * pair + row % 2) * per_word + column % per_word;
  }

  /// Calls `visit(lane, word)` for all of a dense atom's words, in the order of the runs.
  template <class Visit>
  constexpr void for_each_word(Visit visit) const {
    constexpr int run_words = run_bytes / 4;
    for (int first = 0; first < dense.lane_words(); first += run_words) {
      for (int lane = 0; lane < warp_size; ++lane) {
        for (int word = first; word < first + run_words; ++word) visit(lane, word);
      }
    }
  }
};

}  // namespace kernels
