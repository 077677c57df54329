// What every decoder for the tensor cores has in common. Mainloops move atoms of 16 rows and call a decoder; they do
// not know what is in one. They multiply one tile of x at a time, and a step has up to four.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/scaling.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

/// A step meets `Columns` of x, whose type is `OperandType`.
template <class ScalingType, class OperandType, bool Sparse, int Columns>
struct TileProducts {
  using Scaling = ScalingType;
  using Operand = OperandType;
  using Sum = SumOf<Operand>;

  static constexpr int columns = Columns;
  static constexpr int x_tiles = Columns * sizeof(Operand) / AtomLayout::x_tile_bytes;
  static constexpr int tile_fragments = Sparse ? 2 : 4;

  /// In a descriptor of x, from one fragment to the next.
  static constexpr int x_step = AtomLayout::x_tile_bytes / 16 / tile_fragments;

  /// A lane's weights for one tile of x. With 16 bits, two fragments share a word of positions.
  struct Fragments {
    Words4 values[tile_fragments];
    u32 positions[2];
  };
  static constexpr int second_selector = sizeof(Operand) == 2 ? 1 : 0;

  /// Whether a product in flight may read what was fetched for it, and not only the fragments that were made of that.
  static constexpr bool products_read_fetched = true;

  /// The first column of x that a row meets in a step, unless the step's columns are not adjacent.
  static constexpr bool gathers_x = false;
  static int x_column(const u8* /*weights*/, int /*row*/, int step) { return step * Columns; }

  /// Every thread of the grid calls it first, where a decoder has tables beside its atoms.
  static void prefetch_tables(const u8* /*weights*/, int /*block_threads*/) {}

  /// Adds the product of the tile's first or second half and that of 8 tokens, as `load_matrices` gives them.
  static void multiply(Sum* sums, const Fragments& weights, int half, const Words4& x) {
    if constexpr (!Sparse) {
      ptx::mma<Operand>(sums, weights.values[2 * half], x.at[0], x.at[1]);
      ptx::mma<Operand>(sums, weights.values[2 * half + 1], x.at[2], x.at[3]);
    } else if (half == 0) {
      ptx::mma_sparse<Operand, 0>(sums, weights.values[0], x, weights.positions[0]);
    } else {
      ptx::mma_sparse<Operand, second_selector>(sums, weights.values[1], x, weights.positions[1]);
    }
  }

  /// Starts a warpgroup's products with a whole tile. `weights` must stay as they are until those have ended.
  template <int Count>
  static void start_products(Sum (&sums)[Count], Fragments& weights, const void* x_tile) {
    const u64 x = ptx::describe_x(x_tile);
#pragma unroll
    for (int i = 0; i < tile_fragments; ++i) ptx::pin(weights.values[i]);
    ptx::begin_products();
    if constexpr (Sparse) {
      ptx::wgmma_sparse<Operand, 0>(sums, weights.values[0], x, weights.positions[0]);
      ptx::wgmma_sparse<Operand, second_selector>(sums, weights.values[1], x + x_step, weights.positions[1]);
    } else {
#pragma unroll
      for (int i = 0; i < tile_fragments; ++i) ptx::wgmma<Operand>(sums, weights.values[i], x + i * x_step);
    }
  }

  /// The scales of blocks, which are in fp32, multiply partial sums. These are those of rows `row` and `row + 1`.
  static Vector<float, 2> block_scales(const u8* weights, int row, int step) {
    row = smaller(row, Scaling::layout().rows - 2);
    const int block = step * Columns / Scaling::layout().group_columns;
    return {Scaling::group_scale(weights, row, block), Scaling::group_scale(weights, row + 1, block)};
  }
};

}  // namespace kernels
