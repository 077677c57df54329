// What the decoders of layouts/atoms.cuh have in common. Mainloops move atoms and call a decoder; they do not know what
// is in one. They multiply one tile of x at a time, and a step has one or two.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/scaling.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

namespace kernels {

template <class ScalingType, AtomLayout Layout>
struct AtomProducts {
  using Scaling = ScalingType;
  using Operand = typename Scaling::Operand;
  using Sum = SumOf<Operand>;

  static constexpr bool sparse = Layout.sparse;
  static constexpr int atom_bytes = Layout.atom_bytes();
  static constexpr int steps = Layout.steps();
  static constexpr int columns = Layout.columns();
  static constexpr int x_tiles = Layout.x_tiles();
  static constexpr int tile_fragments = Layout.fragments() / x_tiles;
  static constexpr int x_step =
      AtomLayout::x_tile_bytes / 16 / tile_fragments;  ///< In a descriptor, to the next fragment.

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

  /// A lane's weights for one tile of x. With 16 bits, two fragments share a word of positions.
  struct Fragments {
    Words4 values[tile_fragments];
    u32 positions[2];
  };
  static constexpr int second_selector = sizeof(Operand) == 2 ? 1 : 0;

  static constexpr int positions_word(int tile, int fragment) {
    return !sparse ? 0 : sizeof(Operand) == 2 ? tile : fragment;
  }

  /// Adds the product of the tile's first or second half and that of 8 tokens, as `load_matrices` gives them.
  static void multiply(Sum* sums, const Fragments& weights, int half, const Words4& x) {
    if constexpr (!sparse) {
      ptx::mma<Operand>(sums, weights.values[2 * half], x.at[0], x.at[1]);
      ptx::mma<Operand>(sums, weights.values[2 * half + 1], x.at[2], x.at[3]);
    } else if (half == 0) {
      ptx::mma_sparse<Operand, 0>(sums, weights.values[0], x, weights.positions[0]);
    } else {
      ptx::mma_sparse<Operand, second_selector>(sums, weights.values[1], x, weights.positions[1]);
    }
  }

  /// The scales of blocks, which are in fp32, multiply partial sums. These are those of rows `row` and `row + 1`.
  static Vector<float, 2> block_scales(const u8* weights, int row, int step) {
    row = smaller(row, Scaling::layout().rows - 2);
    const int block = step * columns / Scaling::layout().group_columns;
    return {Scaling::group_scale(weights, row, block), Scaling::group_scale(weights, row + 1, block)};
  }

 protected:
  /// One weight's atom, and its first bit there, which is negative if it was pruned.
  struct Place {
    Place(const u8* weights, int row, int column)
        : atom(weights + atom_offset(row / AtomLayout::rows, column / columns)) {
      row %= AtomLayout::rows;
      column %= columns;
      if constexpr (sparse) {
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
