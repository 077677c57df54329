// Attention on the tensor cores. A block owns one head of one piece of a window (graph/index.cuh), and a warp 16 of
// its rows. Each step gathers the keys and values of some columns, once for all 64 rows, and scores every pair.
//
//              step 0              step 1
//   warp 0   | x . . x . x x . | . x . . ...      x: an edge
//   warp 1   | . x . x x . . . | x x . . ...
#pragma once

#include "attention/windows/strip.cuh"

namespace kernels {

/// A lane's two rows. The four lanes of a row share its top, but add their totals only at the end.
template <class Config>
struct WindowRows {
  Softmax softmax[2];
  FeatureSums<Config> sums;

  template <class IsEdge>
  void add_step(Scores<Config> scores, float scale, const IsEdge& is_edge, const SharedRow<Config>* values) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = no_score();
#pragma unroll
      for (int i = 0; i < scores.lane_columns; ++i) {
        scores(row, i) = is_edge(row, i) ? scores(row, i) * scale : no_score();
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
  }

  /// Adds the totals of a row's four lanes, once its steps are done. The whole warp calls it.
  void join_lanes(int row) {
    float& total = softmax[row].totals.total;
    total += ptx::exchange(total, 1);
    total += ptx::exchange(total, 2);
  }

  template <class To>
  void store(int row, const To& destination) {
    const float factor = destination.finish(softmax[row], window_column(0) == 0);
    destination.template store<2, 8>(0, window_column(0), sums.of_row(row).at, factor);
  }

  /// False if any of the values was not finite, since each reaches every row.
  bool has_finite_sums() {
    float zero = 0;
#pragma unroll
    for (int i = 0; i < sums.lane_columns; ++i) zero += 0 * sums(0, i);
    return zero == 0;
  }
};

template <class Config>
void windows_forward(const AttentionArguments& arguments) {
  const AttentionOperands& operands = arguments.operands;
  const int head = ptx::block_index() % Config::heads;
  const Piece piece = read_piece(arguments.index.pieces + ptx::block_index() / Config::heads);

  // Where there is no edge a value is multiplied by zero, which would spread a NaN or an infinity over the window. That
  // is rare, so a block looks only at its sums, and if need be starts again with more care.
  WindowRows<Config> rows;
#pragma unroll 1
  for (bool isolates = false;; isolates = true) {
    WindowPipeline<Config> ring(arguments.index, piece, head, operands.k, operands.v);
    ptx::wait_for_previous_kernel();
    const Queries<Config> queries(ring.start(operands.q));
    rows = {};
    ring.for_each_step([&](const auto* keys, auto* values, const auto* edges) {
      if (isolates) isolate_non_finite<Config>(rows.sums, values, edges);
      rows.add_step(queries.times(keys), operands.scale, LaneEdges<Config>(edges), values);
    });
    if (isolates || !ptx::any_in_block(!rows.has_finite_sums())) break;
  }

#pragma unroll
  for (int own = 0; own < 2; ++own) {
    rows.join_lanes(own);
    const int row = row_of<Config>(arguments.index, piece, window_row(own));
    if (row >= 0) rows.store(own, Destination<Config>(arguments, row, piece.slot, window_row(own), head));
  }
}

}  // namespace kernels
