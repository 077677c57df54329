// The three kernels that keep the largest columns of x out of its codes, as LLM.int8() does.
#pragma once

#include "linear/arguments.cuh"
#include "linear/staging/x_row.cuh"
#include "ptx/numbers.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// The largest finite magnitude in each column of x. A block owns 32 columns of every token, so blocks share nothing. A
/// thread owns one piece of every few tokens.
template <class Config>
void column_maxima(const StagingArguments& arguments) {
  using T = typename Config::Value;
  constexpr int pieces = warp_size / piece_columns;
  constexpr int tokens_at_once = Config::threads / pieces;
  constexpr int loads_in_flight = 4;
  constexpr int warps = Config::threads / warp_size;
  const int thread = ptx::thread_index();
  const int first = ptx::block_index() * warp_size + thread % pieces * piece_columns;
  const T* x = static_cast<const T*>(arguments.x);

  ptx::wait_for_previous_kernel();
  float largest[piece_columns] = {};
  const auto search = [&](bool is_aligned) {
    for (i64 token = thread / pieces; token < arguments.m; token += loads_in_flight * tokens_at_once) {
      XPiece<T> loaded[loads_in_flight];
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i) {
        const i64 row = smaller(token + i * tokens_at_once, arguments.m - 1);
        loaded[i] = load_piece<Config::k>(x + row * arguments.x_stride, first, is_aligned);
      }
#pragma unroll
      for (int i = 0; i < loads_in_flight * piece_columns; ++i) {
        // An infinity or a NaN spoils its own token, and must not take the place of the others' outliers.
        const u32 bits = magnitude_bits(loaded[i / piece_columns][i % piece_columns]);
        float& so_far = largest[i % piece_columns];
        if (bits < infinity_bits) so_far = ptx::larger(so_far, ptx::as_float(bits));
      }
    }
  };
  holds_aligned_pieces(x) && arguments.x_stride % piece_columns == 0 ? search(true) : search(false);

  auto& of_warps = ptx::shared_memory<float[warps][warp_size]>();
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
#pragma unroll
    for (int bit = pieces; bit < warp_size; bit *= 2) {
      largest[i] = ptx::larger(largest[i], ptx::exchange(largest[i], bit));
    }
    if (thread % warp_size < pieces) of_warps[thread / warp_size][thread % pieces * piece_columns + i] = largest[i];
  }
  ptx::sync_block();
  if (thread >= warp_size) return;
  float of_block = 0;
#pragma unroll
  for (int warp = 0; warp < warps; ++warp) of_block = ptx::larger(of_block, of_warps[warp][thread]);
  arguments.column_maxima[ptx::block_index() * warp_size + thread] = of_block;
}

/// How many columns have a larger maximum than `maximum`, or the same one and a lower number than `column`.
template <class Config>
int columns_before(const float* maxima, float maximum, int column) {
  constexpr int width = 4;
  u32 count = 0;
#pragma unroll 8
  for (int first = ptx::thread_index() * width; first < Config::k; first += Config::threads * width) {
    const auto others = *reinterpret_cast<const Vector<float, width>*>(maxima + first);
#pragma unroll
    for (int i = 0; i < width; ++i) count += others.at[i] > maximum || (others.at[i] == maximum && first + i < column);
  }
  count = block_sum<Config::threads>(count, &ptx::shared_memory<u32>());
  ptx::sync_block();
  return static_cast<int>(count);
}

/// Lists the largest few of the columns whose maxima exceed the threshold, and marks them in a mask.
///
/// A block owns 32 columns. For each that exceeds the threshold, the whole block counts the columns that come before
/// it, and that count is its place in the list: nothing is sorted, and blocks share nothing.
template <class Config>
void choose_outliers(const StagingArguments& arguments) {
  const int first = ptx::block_index() * warp_size;
  const bool is_writer = ptx::thread_index() == 0;

  ptx::wait_for_previous_kernel();
  const float own_maximum = arguments.column_maxima[first + ptx::thread_index() % warp_size];

  u32 mask = 0;
  for (int lane = 0; lane < warp_size; ++lane) {
    const float maximum = ptx::as_float(ptx::shuffle(ptx::as_bits(own_maximum), lane));
    if (maximum <= Config::threshold) continue;
    const int place = columns_before<Config>(arguments.column_maxima, maximum, first + lane);
    if (place >= Config::outliers) continue;
    mask |= 1U << lane;
    if (is_writer) arguments.outlier_columns[place] = first + lane;
  }
  if (is_writer) arguments.outlier_mask[ptx::block_index()] = mask;

  if (ptx::block_index() > 0) return;
  const int exceeding = columns_before<Config>(arguments.column_maxima, Config::threshold, 0);
  if (is_writer) *arguments.outlier_count = smaller(exceeding, Config::outliers);
}

/// The outliers' share of x Wᵀ, in fp32, which the product's epilogue adds.
///
/// A block owns a tile of tokens by rows. A thread owns one row, whose weights in the outliers' columns it holds in
/// registers across the tokens. The tokens' values in those columns are in shared memory. Both have `places` columns,
/// and the values are zero in those that this call does not need.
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
