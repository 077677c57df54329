// Attention on the tensor cores. A block owns one head of one piece of a window (graph/index.cuh), and a warp 16 of
// its rows. Each step gathers the keys and values of some columns, once for all 64 rows, and scores every pair.
//
//              step 0              step 1
//   warp 0   | x . . x . x x . | . x . . ...      x: an edge
//   warp 1   | . x . x x . . . | x x . . ...
#pragma once

#include "attention/windows/strip.cuh"

namespace kernels {

template <class Config>
void windows_forward(const AttentionArguments& arguments) {
  const AttentionOperands& operands = arguments.operands;
  const int head = ptx::block_index() % Config::heads;
  ptx::release_next_kernel();
  const Piece piece = read_piece(arguments.index.pieces + ptx::block_index() / Config::heads);
  WindowRing<Config> ring(arguments.index, piece, head, operands.k, operands.v);
  ptx::wait_for_previous_kernel();

  const Queries<Config> queries(ring.start(operands.q));
  Softmax softmax[2];  // The four lanes of a row share its top, but add their totals only at the end.
  FeatureSums<Config> sums;
  ring.for_each_step([&](const auto* keys, const auto* values, const auto* edges) {
    const LaneEdges<Config> is_edge(edges);
    Scores<Config> scores = queries.times(keys);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = no_score();
#pragma unroll
      for (int i = 0; i < scores.lane_columns; ++i) {
        scores(row, i) = is_edge(row, i) ? scores(row, i) * operands.scale : no_score();
        top = ptx::larger(top, scores(row, i));
      }
      top = ptx::larger(top, ptx::exchange(top, 1));
      const float decay = softmax[row].raise_to(ptx::larger(top, ptx::exchange(top, 2)));
#pragma unroll
      for (int i = 0; i < scores.lane_columns; ++i) scores(row, i) = softmax[row].add(scores(row, i));
#pragma unroll
      for (int i = 0; i < sums.lane_columns; ++i) sums(row, i) *= decay;
    }
    add_weighted<Config>(sums, scores, values);
  });

#pragma unroll
  for (int own = 0; own < 2; ++own) {
    float& total = softmax[own].totals.total;
    total += ptx::exchange(total, 1);
    total += ptx::exchange(total, 2);
    const int row = row_of<Config>(arguments.index, piece, window_row(own));
    if (row < 0) continue;
    const Destination<Config> destination(arguments, row, piece.slot, window_row(own), head);
    const float factor = destination.finish(softmax[own], window_column(0) == 0);
    destination.template store<2, 8>(0, window_column(0), sums.of_row(own).at, factor);
  }
}

}  // namespace kernels
