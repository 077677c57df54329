// The input's gradient of an fp32 layer, on the CUDA cores. It asks the layout for one weight at a time.
//
// A block owns `column_tile` columns of dx by `token_tile` tokens, and a thread one column. dy passes through shared
// memory, 64 columns at a time.
#pragma once

#include "linear/gradient/transposed.cuh"
#include "linear/rasterisation.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void plain_gradient(const GradientArguments& call) {
  using Weights = typename Config::Weights;
  using Four = Vector<float, 4>;
  constexpr int fours = gradient_step / 4;
  static_assert(ScalarWeights<Weights> && Config::column_tile == Config::threads);
  auto& tile = ptx::shared_memory<Four[Config::token_tile][fours]>();
  const auto corner = Rasterisation<Config::k, Config::column_tile, Config::token_tile>(call.m)[ptx::block_index()];
  const int tokens = static_cast<int>(smaller<i64>(Config::token_tile, call.m - corner.token));
  const int column = corner.row + ptx::thread_index();
  const float* dy = static_cast<const float*>(call.dy) + corner.token * call.dy_stride;
  ptx::wait_for_previous_kernel();

  float accum[Config::token_tile] = {};
#pragma unroll 1
  for (int first = 0; first < call.dy_columns; first += gradient_step) {
    const int count = smaller(fours, ceil_div(call.dy_columns - first, 4));
    ptx::sync_block();
    for (int i = ptx::thread_index(); i < tokens * fours; i += Config::threads) {
      const auto* row = reinterpret_cast<const Four*>(dy + i / fours * call.dy_stride + first);
      if (i % fours < count) tile[i / fours][i % fours] = row[i % fours];
    }
    ptx::sync_block();

    float sums[Config::token_tile] = {};  // Short sums round less.
#pragma unroll 1
    for (int four = 0; four < count; ++four) {
      Four weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = call.first_row + (first + 4 * four + i) * Config::row_step + Config::row_parity;
        const int row = smaller(own, call.end_row - 1);
        weights.at[i] = Weights::Scaling::row_scale(call.weights, row) *
                        Weights::weight(call.weights, row, smaller(column, Config::k - 1));
      }
#pragma unroll
      for (int token = 0; token < Config::token_tile; ++token) {
        const Four values = tile[token][four];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[token] += weights.at[i] * values.at[i];
      }
    }
#pragma unroll
    for (int token = 0; token < Config::token_tile; ++token) accum[token] += sums[token];
  }

  if (column >= Config::k) return;
  float* dx =
      static_cast<float*>(call.dx) + i64{corner.token} * Config::k + source_column<Config>(call.weights, column);
#pragma unroll
  for (int token = 0; token < Config::token_tile; ++token) {
    if (token < tokens) dx[i64{token} * Config::k] = accum[token];
  }
}

}  // namespace kernels
