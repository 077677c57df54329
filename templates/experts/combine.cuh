// Adds each token's rows, times their routing weights, in fp32 and in the order of its slots.
//
// A block owns a run of columns of one token, and a thread one piece of them.
#pragma once

#include "experts/routes.cuh"
#include "linear/staging/x_row.cuh"

namespace kernels {

template <class Config>
void combine(const CombineArguments& arguments) {
  using T = typename Config::Value;
  using Piece = XPiece<T>;
  constexpr int pieces = ceil_div(Config::n, piece_columns);
  constexpr int runs = ceil_div(pieces, Config::threads);
  constexpr int slots_in_flight = smaller(Config::active, 8);
  const int token = ptx::block_index() / runs;
  const int piece = smaller(ptx::block_index() % runs * Config::threads + ptx::thread_index(), pieces - 1);
  const auto pair_of = [&](int slot) { return token * Config::active + smaller(slot, Config::active - 1); };
  const auto row_of = [&](int pair) {
    if constexpr (Config::is_sorted) return ptx::read_from_l2(arguments.pair_rows + pair);
    return expert_of<Config>(arguments.routes, pair) < Config::experts ? pair : nowhere;
  };

  float sums[piece_columns] = {};
#pragma unroll 1
  for (int first = 0; first < Config::active; first += slots_in_flight) {
    int rows[slots_in_flight];
#pragma unroll
    for (int i = 0; i < slots_in_flight; ++i) rows[i] = row_of(pair_of(first + i));
    ptx::wait_for_previous_kernel();

    Piece values[slots_in_flight];
    float weights[slots_in_flight];
#pragma unroll
    for (int i = 0; i < slots_in_flight; ++i) {
      values[i] = static_cast<const Piece*>(arguments.rows)[i64{larger(rows[i], 0)} * pieces + piece];
      weights[i] = arguments.are_weights_fp32
                       ? static_cast<const float*>(arguments.weights)[pair_of(first + i)]
                       : ptx::to_float(static_cast<const T*>(arguments.weights)[pair_of(first + i)]);
    }
#pragma unroll
    for (int i = 0; i < slots_in_flight; ++i) {
      if (first + i >= Config::active || rows[i] == nowhere) continue;
#pragma unroll
      for (int j = 0; j < piece_columns; ++j) sums[j] += weights[i] * values[i][j];
    }
  }

  if (piece != ptx::block_index() % runs * Config::threads + ptx::thread_index()) return;
  T* to = static_cast<T*>(arguments.y) + token * arguments.y_stride + piece * piece_columns;
  if (Config::n % piece_columns == 0 && holds_aligned_pieces(to)) {
    *reinterpret_cast<Piece*>(to) = Piece::rounded(sums);
    return;
  }
#pragma unroll
  for (int j = 0; j < piece_columns; ++j) {
    if (piece * piece_columns + j < Config::n) to[j] = round_to<T>(sums[j]);
  }
}

}  // namespace kernels
