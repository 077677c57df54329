// Every linear problem, slowly: it asks the layout for one weight at a time.
//
// A block owns 32 rows by `token_tile` tokens, a warp all of that for every few runs of 16 columns
// (linear/sliced_tile.cuh), and a lane one row.
#pragma once

#include "linear/sliced_tile.cuh"
#include "numbers/codecs.cuh"

namespace kernels {

template <class Config>
struct PlainMainloop {
  using Accumulator = typename Config::Weights::Accumulator;
  using Tile = SlicedTile<Config>;
  static constexpr int columns = 16;
  static constexpr int steps = ceil_div(Config::k, columns);
  static_assert(Config::row_tile == warp_size && Config::depth == 1);

  const LinearArguments& arguments;
  const Tile& tile;
  int first_column;
  Accumulator accum[Config::token_tile];

  /// The quicker conversion makes a number of a NaN.
  static float widened(fp8 value) { return codecs::Fp8::to_float(value.bits); }
  static float widened(auto value) { return ptx::to_float(value); }

  void load_weights(int, int ahead) { first_column = (tile.first_step + ahead) * columns; }
  void load_x(int, int) {}
  void skip() {}

  void multiply(int) {
    const int row = smaller(tile.first_row + tile.lane, Config::n - 1);
    const auto* x =
        static_cast<const typename Config::Weights::Operand*>(arguments.x) + tile.first_token * arguments.x_stride;
#pragma unroll 2
    for (int column = first_column; column < smaller(first_column + columns, Config::k); ++column) {
      const auto weight = static_cast<Accumulator>(Config::Weights::weight(arguments.weights, row, column));
#pragma unroll
      for (int token = 0; token < Config::token_tile; ++token) {
        if (token < tile.tokens)
          accum[token] += weight * static_cast<Accumulator>(widened(x[token * arguments.x_stride + column]));
      }
    }
  }

  void leave_accum() {
#pragma unroll
    for (int token = 0; token < Config::token_tile; ++token) {
      tile.accum(token, tile.lane / 2).at[tile.lane % 2] = accum[token];
    }
  }
};

template <class Config>
void plain(const LinearArguments& arguments) {
  static_assert(ScalarWeights<typename Config::Weights>);
  run_sliced<PlainMainloop<Config>>(arguments);
}

}  // namespace kernels
