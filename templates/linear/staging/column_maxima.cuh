// The largest finite magnitude in each column of x. A block owns 32 columns of every token, so blocks share nothing. A
// thread owns one piece of every few tokens.
#pragma once

#include "linear/staging/arguments.cuh"
#include "linear/staging/x_row.cuh"
#include "ptx/thread.cuh"

namespace kernels {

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

}  // namespace kernels
