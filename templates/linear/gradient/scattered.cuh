// Wᵀ from any layout that gives `Access::scattered`. A warp zeroes a dense slice of 16 rows by 128 columns in shared
// memory, and two lanes put each row's kept weights in it. That serves all the tokens of a tile.
//
// Rows are interleaved in pairs, so one load brings a lane four words of its fragments:
//
//   | rows 0 and 1 of column 0 | of column 1 | ... | padding |  rows 8 and 9 ... |  rows 2 and 3 ... |
#pragma once

#include "linear/gradient/transposed.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// Calls `visit(column, operand)` for one half of a row's kept weights in a tile, and perhaps for some outside it.
/// The column counts from the tile's first.
template <class Weights>
concept ScatteredWeights = requires(const u8* weights, int row, int tile_column, int half, void visit(u32, float)) {
  Weights::scatter(weights, row, tile_column, half, visit);
};

/// In its place, a whole warp visits a strip's weights.
template <class Weights>
concept ScatteredStrips = requires(const u8* weights, int strip, int tile_column, void visit(int, Vector<float, 2>)) {
  Weights::scatter_strip(weights, strip, tile_column, 0, visit);
};

template <class Config>
struct DenseSlice {
  using T = typename Config::Value;
  using Weights = typename Config::Weights;
  static_assert((ScatteredWeights<Weights> || ScatteredStrips<Weights>)&&Config::column_tile == scattered_columns);

  alignas(16) T data[gradient_slice / 2][scattered_columns + scattered_padding][2];

  static constexpr int place(int pair) { return pair % 4 * 2 + pair / 4; }

  /// With the rows that meet dy from `dy_column` on. The whole warp takes part.
  void fill(const GradientArguments& call, int dy_column, int tile_column) {
    const int lane = ptx::thread_index() % warp_size;
#pragma unroll
    for (auto& pair : data) {
#pragma unroll
      for (int i = 0; i < sizeof(T) / 2; ++i) reinterpret_cast<Words4*>(pair)[i * warp_size + lane] = {};
    }
    ptx::sync_warp();
    put_weights(call, dy_column, tile_column, lane);
    if constexpr (has_wide_rows<Config>) put_wide_rows(call, dy_column, tile_column, lane);
  }

 private:
  static int row_for(const GradientArguments& call, int dy_column) {
    return call.first_row + dy_column * Config::row_step + Config::row_parity;
  }

  /// They are few, so the warp writes each again, one weight at a time.
  void put_wide_rows(const GradientArguments& call, int dy_column, int tile_column, int lane) {
    ptx::sync_warp();
#pragma unroll 1
    for (int own = 0; own < gradient_slice; ++own) {
      const int row = row_for(call, dy_column + own);
      const int slot = row < call.end_row ? Config::WideRows::slot(call.weights, row) : -1;
      if (slot < 0) continue;
#pragma unroll 1
      for (int column = lane; column < smaller(scattered_columns, Config::k - tile_column); column += warp_size) {
        data[place(own / 2)][column][own % 2] =
            round_to<T>(Config::WideRows::weight(call.weights, row, slot, tile_column + column));
      }
    }
  }

  void put_weights(const GradientArguments& call, int dy_column, int tile_column,
                   int lane) requires ScatteredStrips<Weights> {
#pragma unroll 1
    for (int i = 0; i < Config::row_step; ++i) {
      const int first_row = call.first_row + dy_column * Config::row_step + i * gradient_slice;
      if (first_row >= call.end_row) return;
      const int row = first_row + lane / 4 * 2;
      const float scales[] = {Weights::Scaling::row_scale(call.weights, row),
                              Weights::Scaling::row_scale(call.weights, row + 1)};
      const int own = (i * gradient_slice + lane / 4 * 2) / Config::row_step;
      const auto put = [&](int column, Vector<float, 2> operands) {
        const auto weight = [&](int second) {
          return row + second < call.end_row ? Weights::Scaling::weight_of(operands.at[second], scales[second]) : 0;
        };
        T* pair = data[place(own / 2)][column];
        if constexpr (Config::row_step == 1) {
          const float both[] = {weight(0), weight(1)};
          *reinterpret_cast<Packed<T, 2>*>(pair) = Packed<T, 2>::rounded(both);
        } else {
          pair[own % 2] = round_to<T>(weight(Config::row_parity));
        }
      };
      Weights::scatter_strip(call.weights, first_row / gradient_slice, tile_column, lane, put);
    }
  }

  void put_weights(const GradientArguments& call, int dy_column, int tile_column,
                   int lane) requires ScatteredWeights<Weights> {
    const int pair = lane % 8, second = lane / 8 % 2, half = lane / 16;
    const int row = row_for(call, dy_column + 2 * pair + second);
    if (row >= call.end_row) return;
    const float scale = Weights::Scaling::row_scale(call.weights, row);
    // Weights of other tiles go to the padding. With no branch, the loads overlap.
    Weights::scatter(call.weights, row, tile_column, half, [&](u32 column, float operand) {
      data[place(pair)][smaller<u32>(column, scattered_columns + half)][second] =
          round_to<T>(Weights::Scaling::weight_of(operand, scale));
    });
  }
};

/// Takes a DenseSlice for an atom.
template <class Config>
class TransposedDense {
  using Dense = DenseSlice<Config>;
  static_assert(sizeof(Dense) == Config::atom_bytes);

 public:
  TransposedDense(const GradientArguments& /*call*/, int column, int lane)
      : column_(static_cast<u32>(column) % scattered_columns), pair_(lane % 4) {}

  TransposedSlice slice(const u8* atom, int /*step_row*/, int /*index*/) const {
    const auto& dense = *reinterpret_cast<const Dense*>(atom);
    TransposedSlice slice;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Words4 words = *reinterpret_cast<const Words4*>(dense.data[Dense::place(pair_ + 4 * half)][column_]);
#pragma unroll
      for (int i = 0; i < 4; ++i) slice.word(i, half) = words.at[i];
    }
    return slice;
  }

 private:
  int column_;
  int pair_;
};

}  // namespace kernels
