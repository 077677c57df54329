// What the decoders of layouts/atoms.cuh have in common.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/tile_products.cuh"

namespace kernels {

template <class Scaling, AtomLayout Layout>
struct AtomProducts : TileProducts<Scaling, typename Scaling::Operand, Layout.sparse, Layout.columns()> {
  using Operand = typename Scaling::Operand;

  static constexpr int atom_bytes = Layout.atom_bytes();
  static constexpr int steps = Layout.steps();
  static constexpr int x_columns = Layout.k;

  /// The assembler serialises sparse 8-bit products whose positions were fetched ahead.
  static constexpr bool fetches_ahead = !Layout.sparse || sizeof(Operand) == 2;

  static constexpr AtomLayout layout() { return Layout; }
  static constexpr i64 atom_offset(i64 strip, int step) { return layout().atom_offset(strip, step); }

  /// A lane's share of an atom's.
  struct Positions {
    u32 at[2];
  };

  static Positions read_positions(const void* shared, int lane) {
    Positions positions = {};
#pragma unroll
    for (int i = 0; i < layout().position_words(); ++i) {
      positions.at[i] =
          *reinterpret_cast<const u32*>(static_cast<const u8*>(shared) + layout().lane_positions_offset(lane, i));
    }
    return positions;
  }

  static constexpr int positions_word(int tile, int fragment) {
    return !Layout.sparse ? 0 : sizeof(Operand) == 2 ? tile : fragment;
  }

 protected:
  /// One weight's atom, and its first bit there, which is negative if it was pruned.
  struct Place {
    Place(const u8* weights, int row, int column)
        : atom(weights + atom_offset(row / AtomLayout::rows, column / Layout.columns())) {
      row %= AtomLayout::rows;
      column %= Layout.columns();
      if constexpr (Layout.sparse) {
        const int kept = at<u16>(layout().position_offset(row, column / 16)) >> (column & 12);
        const bool is_second = (kept >> 2 & 3) == column % 4;
        if (is_second || (kept & 3) == column % 4) bit = layout().value_bit(row, column / 4 * 2 + is_second);
      } else {
        bit = layout().value_bit(row, column);
      }
    }

    template <class T>
    T at(int offset) const {
      return *reinterpret_cast<const T*>(atom + offset);
    }

    const u8* atom;
    int bit = -1;
  };

  static float block_scale(const u8* weights, int row, int column) {
    return Scaling::group_scale(weights, row, column / Scaling::layout().group_columns);
  }
};

}  // namespace kernels
