// Small batches on the CUDA cores, for weights in records: any pattern and type, unless x is quantised.
//
// A block owns `row_tile` rows by `token_tile` tokens, a warp all of that for some steps of k (linear/sliced_tile.cuh),
// and a lane one row of every 32. All lanes are in the same window of columns at once, so the warp keeps that window of
// x in registers, one grain to a lane, and a kept weight fetches its x with a shuffle. No access can meet another in a
// bank, and x may have any alignment. Two 16-bit tokens share a shuffle.
//
//   lane      0    1    2    3   ...  31
//   x         x0   x1   x2   x3       x31
//   row r     .    w    .    w        .       sum += w · shuffle(x, 1), and then w · shuffle(x, 3)
#pragma once

#include "layouts/records.cuh"
#include "linear/sliced_tile.cuh"

namespace kernels {

template <class Config>
struct GatherMainloop {
  using T = typename Config::Value;
  using Weights = typename Config::Weights;
  using Tile = SlicedTile<Config>;
  static constexpr int steps = Weights::layout().steps();
  static constexpr int tokens = Config::token_tile;
  static constexpr int rows = Config::row_tile / warp_size;  ///< Of each lane.
  static constexpr int columns = Weights::layout().columns();
  static constexpr int width = Weights::layout().grain_columns;
  static constexpr int turns = Weights::layout().window_turns();
  static constexpr int tokens_per_word = smaller(tokens, values_per_word<T>);

  /// This lane's grain of a window, or its two. Tokens are paired only when used: to do it sooner would await the load.
  using Window = u32[turns][width][tokens];

  const LinearArguments& arguments;
  const Tile& tile;
  int place = tile.lane % RecordLayout::rows;
  int row = tile.lane - place + place % 8 * 2 + place / 8;  ///< In the tile. Lanes take them as they are stored.
  int own_column = tile.first_step * columns + tile.lane * width;
  const T* own_x = static_cast<const T*>(arguments.x) + tile.first_token * arguments.x_stride + own_column;
  typename Weights::Record records[Config::depth][rows];
  Window x[Config::depth][Weights::windows];
  float accum[rows][tokens];
  int first_columns[Config::depth];

  /// Rows past the layout's repeat its last 32, and their accumulators are never stored.
  int weight_row(int i) const {
    constexpr int last = (Config::n - 1) / warp_size * warp_size;
    return (i == 0 ? tile.first_row : smaller(tile.first_row + i * warp_size, last)) + row;
  }

  void load_weights(int slot, int ahead) {
    first_columns[slot] = (tile.first_step + ahead) * columns;
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const u8* own =
          arguments.weights + Weights::layout().chunk_offset(weight_row(i) / RecordLayout::rows, tile.first_step);
      records[slot][i] = Weights::stream(own + Weights::layout().chunk_offset(0, ahead), place);
    }
  }

  void load_x(int slot, int ahead) {
    constexpr bool every_column_exists = Config::k % columns == 0 && Weights::window_grains % warp_size == 0;
    const int first_column = own_column + ahead * columns;
#pragma unroll
    for (int token = 0; token < tokens; ++token) {
      const T* from = own_x + (token < tile.tokens ? token : 0) * arguments.x_stride + ahead * columns;
#pragma unroll
      for (int i = 0; i < Weights::windows * turns * width; ++i) {
        const int window = i / width / turns;
        const int turn = i / width % turns;
        const int offset = (window * Weights::window_grains + turn * warp_size) * width + i % width;
        const bool exists = every_column_exists || first_column + offset < Config::k;
        x[slot][window][turn][i % width][token] = exists ? bits_of(from[offset]) : 0;
      }
    }
  }

  void skip() {}

  void multiply(int slot) {
#pragma unroll
    for (int i = 0; i < Weights::windows * rows; ++i) multiply_window(slot, i / rows, i % rows);
  }

  void leave_accum() {
#pragma unroll
    for (int i = 0; i < rows * tokens; ++i) {
      tile.accum(i % tokens, (i / tokens * warp_size + row) / 2).at[row % 2] = accum[i / tokens][i % tokens];
    }
  }

  void multiply_window(int slot, int window, int own_row) {
    const typename Weights::Record& record = records[slot][own_row];
    Weights::for_each_kept(record, window, [&](int kept, u32 grain) {
#pragma unroll
      for (int column = 0; column < width; ++column) {
        const float code = Weights::code([&](int word) { return record.words[word]; }, kept * width + column);
        const int in_row = first_columns[slot] + (window * Weights::window_grains + grain) * width + column;
        const float weight = Weights::operand(arguments.weights, weight_row(own_row), in_row, code);
        accumulate(accum[own_row], weight, x[slot][window], grain, column);
      }
    });
  }

  static void accumulate(float (&accum)[tokens], float weight, const Window& window, u32 grain, int column) {
#pragma unroll
    for (int token = 0; token < tokens; token += tokens_per_word) {
      u32 word = ptx::shuffle(pack(&window[0][column][token]), grain);
      if constexpr (turns == 2) {
        const u32 second = ptx::shuffle(pack(&window[1][column][token]), grain);
        word = grain < warp_size ? word : second;
      }
#pragma unroll
      for (int i = 0; i < tokens_per_word; ++i) accum[token + i] += weight * unpack(word, i);
    }
  }

  /// A token that travels alone is converted once before its shuffles, not after each.
  static u32 pack(const u32* bits) {
    return tokens_per_word == 1 ? ptx::as_bits(value_in_word<T>(bits[0], 0)) : bits[0] | bits[1] << 16;
  }
  static float unpack(u32 word, int index) {
    return tokens_per_word == 1 ? ptx::as_float(word) : value_in_word<T>(word, index);
  }
};

template <class Config>
void gather(const LinearArguments& arguments) {
  static_assert(GatherWeights<typename Config::Weights>);
  run_sliced<GatherMainloop<Config>>(arguments);
}

}  // namespace kernels
