// Reads layouts/bands.cuh. `Atoms` decodes the condensed matrix, and the table says where x is gathered from.
#pragma once

#include "layouts/bands.cuh"
#include "ptx/thread.cuh"
#include "ptx/wgmma_transposed.cuh"

namespace kernels {

template <class Atoms, BandLayout Layout>
struct BandWeights : Atoms {
  static constexpr int x_columns = Layout.k;
  static constexpr int entry_columns = Layout.entry_columns;
  static constexpr int step_entries = Atoms::columns / entry_columns;
  static constexpr bool gathers_x = Layout.grain_columns % Atoms::columns != 0;

  static constexpr BandLayout bands() { return Layout; }

  /// Those of a row's band. The row may be past n.
  static const int* entries(const u8* weights, int row) {
    constexpr BandLayout layout = Layout;
    return reinterpret_cast<const int*>(weights + layout.entry_offset(smaller(row / layout.rows, layout.bands - 1), 0));
  }

  /// Each copy of x waits for its entries, and would take longer than a step if they came from device memory.
  static void prefetch_tables(const u8* weights, int block_threads) {
    constexpr int sector_bytes = 32;
    constexpr i64 sectors = i64{Layout.bands} * Layout.entries * sizeof(int) / sector_bytes;
#pragma unroll 1
    for (i64 i = i64{ptx::thread_index()} * ptx::block_count() + ptx::block_index(); i < sectors;
         i += i64{ptx::block_count()} * block_threads) {
      ptx::prefetch_to_l2(weights + Layout.first_byte + i * sector_bytes);
    }
  }

  /// Where a step lies within one grain.
  static int x_column(const u8* weights, int row, int step) {
    return ptx::read_index(entries(weights, row) + step * step_entries);
  }

  /// As the atoms', but where an entry is one column, x is transposed.
  template <bool Fresh, int Count>
  static void start_products(typename Atoms::Accumulator (&accum)[Count], const void* slab,
                             const typename Atoms::Fetched& fetched, typename Atoms::Fragments& expanded,
                             const void* x_tile, int k_block) {
    static_assert(!Fresh, "sums of 16 bits and of integers are never promoted");
    if constexpr (entry_columns > 1) {
      Atoms::template start_products<Fresh>(accum, slab, fetched, expanded, x_tile, k_block);
    } else {
      constexpr int fragment_x_bytes = 16 * 128;
      const u64 weights = ptx::describe_weights(slab, Atoms::layout().half_bytes());
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < Atoms::tile_fragments; ++i) {
        ptx::wgmma_transposed<typename Atoms::Operand>(accum, weights + i * Atoms::weights_step,
                                                       static_cast<const u8*>(x_tile) + i * fragment_x_bytes);
      }
    }
  }

  /// Where a row's band keeps a column, or -1. With no branch, its loads overlap.
  static int condensed_column(const u8* weights, int row, int column) {
    constexpr int width = Layout.grain_columns;
    const int first = column / (Layout.group * width) * Layout.keep;
    int found = -1;
#pragma unroll
    for (int i = 0; i < Layout.keep; ++i) {
      if (entries(weights, row)[(first + i) * (width / entry_columns)] == column / width * width) found = first + i;
    }
    return found < 0 ? -1 : found * width + column % width;
  }

  static float weight(const u8* weights, int row, int column) {
    const int own = condensed_column(weights, row, column);
    return own < 0 ? 0 : Atoms::weight(weights, row, own);
  }
};

}  // namespace kernels
