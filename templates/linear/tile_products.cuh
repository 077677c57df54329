// What every decoder for the tensor cores has in common. Mainloops move atoms of 16 rows and call a decoder; they do
// not know what is in one. A step has up to four k-blocks, which are decoded and multiplied one at a time.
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
  using Accumulator = AccumulatorOf<Operand>;

  static constexpr int columns = Columns;
  static constexpr int x_tiles = Columns * sizeof(Operand) / AtomLayout::x_tile_bytes;

  /// A k-block meets `x_halves` halves of tiles of x: one whole tile, unless x is split fp32.
  static constexpr int k_blocks = x_tiles;
  static constexpr int x_halves = 2;
  static constexpr int tile_fragments = Sparse ? 2 : 4;

  /// In a descriptor of x, from one fragment to the next.
  static constexpr int x_step = AtomLayout::x_tile_bytes / 16 / tile_fragments;

  /// A lane's weights for one k-block. With 16 bits, two fragments share a word of metadata.
  struct Fragments {
    Words4 values[tile_fragments];
    u32 metadata[2];
  };
  static constexpr int second_selector = sizeof(Operand) == 2 ? 1 : 0;

  /// Whether a product in flight may read what was fetched for it, and not only the fragments that were made of that.
  static constexpr bool products_read_fetched = true;

  /// The first column of x that a row meets in a step, unless the step's columns are not adjacent.
  static constexpr bool gathers_x = false;
  static int x_column(const u8* /*weights*/, int /*row*/, int step) { return step * Columns; }

  /// Every thread of the grid calls it first, where a decoder has tables beside its atoms.
  static void prefetch_tables(const u8* /*weights*/, int /*block_threads*/) {}

  /// Adds the product of a k-block with one of its halves of x, for 8 tokens, as `load_matrices` gives them.
  static void multiply(Accumulator* accum, const Fragments& weights, int half, const Words4& x) {
    if constexpr (!Sparse) {
      ptx::mma<Operand>(accum, weights.values[2 * half], x.at[0], x.at[1]);
      ptx::mma<Operand>(accum, weights.values[2 * half + 1], x.at[2], x.at[3]);
    } else if (half == 0) {
      ptx::mma_sparse<Operand, 0>(accum, weights.values[0], x, weights.metadata[0]);
    } else {
      ptx::mma_sparse<Operand, second_selector>(accum, weights.values[1], x, weights.metadata[1]);
    }
  }

  /// The descriptor of one of the tiles of a step's `x`, of 2 · Count tokens.
  template <int Count>
  static u64 describe_tile(const void* x, int tile) {
    return ptx::describe_x(static_cast<const u8*>(x) + tile * 2 * Count * AtomLayout::x_tile_bytes);
  }

  /// Starts a warpgroup's products of a k-block. `weights` must stay as they are until those have ended.
  template <bool Fresh, int Count, class Fetched>
  static void start_products(Accumulator (&accum)[Count], const void* /*slab*/, const Fetched& /*fetched*/,
                             Fragments& weights, const void* step_x, int k_block) {
    const u64 x = describe_tile<Count>(step_x, k_block);
#pragma unroll
    for (int i = 0; i < tile_fragments; ++i) ptx::pin(weights.values[i]);
    ptx::begin_products();
    if constexpr (Sparse) {
      ptx::wgmma_sparse<Operand, 0, Fresh>(accum, weights.values[0], x, weights.metadata[0]);
      ptx::wgmma_sparse<Operand, second_selector>(accum, weights.values[1], x + x_step, weights.metadata[1]);
    } else {
      ptx::wgmma<Operand, Fresh>(accum, weights.values[0], x);
#pragma unroll
      for (int i = 1; i < tile_fragments; ++i) ptx::wgmma<Operand>(accum, weights.values[i], x + i * x_step);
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
