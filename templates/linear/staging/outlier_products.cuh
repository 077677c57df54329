// The outliers' share of x Wᵀ, in fp32, which the product's epilogue adds.
//
// A block owns a tile of tokens by rows. A thread owns one row, whose weights in the outliers' columns it holds in
// registers across the tokens. The tokens' values in those columns are in shared memory. Both have `places` columns,
// and the values are zero in those that this call does not need.
#pragma once

#include "linear/staging/arguments.cuh"
#include "ptx/numbers.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void outlier_products(const StagingArguments& arguments) {
  constexpr int width = 4;
  constexpr int places = Config::places;
  constexpr int padded_n = 2 * ceil_div(Config::n, 2);
  constexpr int row_tiles = ceil_div(padded_n, Config::threads);
  const int thread = ptx::thread_index();
  const int row = ptx::block_index() % row_tiles * Config::threads + thread;
  const int weight_row = smaller(row, Config::n - 1);
  const i64 first_token = i64{ptx::block_index() / row_tiles} * Config::token_tile;
  const int tokens = static_cast<int>(smaller<i64>(arguments.m - first_token, Config::token_tile));
  auto& values = ptx::shared_memory<Vector<float, width>[Config::token_tile][places / width]>();

  ptx::wait_for_previous_kernel();
  const int count = *arguments.outlier_count;
  const int place = thread % places;
  const auto* x = static_cast<const typename Config::Value*>(arguments.x) + first_token * arguments.x_stride;
  if (place < count) x += arguments.outlier_columns[place];
#pragma unroll 8
  for (int token = thread / places; token < tokens; token += Config::threads / places) {
    values[token][place / width].at[place % width] = place < count ? ptx::to_float(x[token * arguments.x_stride]) : 0;
  }

  // Every place loads, so that no branch keeps one load waiting for another.
  const float scale = Config::Weights::Scaling::row_scale(arguments.weights, weight_row);
  float weights[places];
#pragma unroll
  for (int i = 0; i < places; ++i) {
    weights[i] = Config::Weights::weight(arguments.weights, weight_row, i < count ? arguments.outlier_columns[i] : 0);
  }
  ptx::sync_block();

  if (row >= padded_n) return;
#pragma unroll 2
  for (int token = 0; token < tokens; ++token) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < places; i += width) {
      const Vector<float, width> loaded = values[token][i / width];
#pragma unroll
      for (int j = 0; j < width; ++j) sum += loaded.at[j] * weights[i + j];
    }
    arguments.addend[(first_token + token) * padded_n + row] = sum * scale;
  }
}

}  // namespace kernels
