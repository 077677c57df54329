// Goes through a piece's edges a batch at a time, reading the next batch's ids while this one's features arrive.
#pragma once

#include "graph/index.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// Past the end of a piece, `column` and `id` are negative.
struct Edge {
  int place;  ///< In the index.
  int column;
  int id;

  bool exists() const { return column >= 0; }
};

template <int Batch, bool NeedsIds>
class EdgeWalk {
 public:
  using Edges = Edge[Batch];

  /// It reads only the index, and so may come before the wait for the previous kernel.
  EdgeWalk(const GraphIndex& index, const Piece& piece) : index_(index), end_(piece.end) { fetch(piece.begin); }

  /// A warp's teams shuffle together, so all make as many calls as the longest needs. Pieces are sorted by length.
  template <class Visit>
  void for_each_batch(Visit visit) {
    const int batches = ceil_div(static_cast<int>(ptx::warp_maximum(end_ - next_[0].place)), Batch);
#pragma unroll 1
    for (int batch = 0; batch < batches; ++batch) {
      Edges edges;
#pragma unroll
      for (int i = 0; i < Batch; ++i) edges[i] = next_[i];
      fetch(edges[0].place + Batch);
      visit(edges);
    }
  }

 private:
  void fetch(int first) {
    const int* columns = index_.columns + first;
    const int* ids = index_.edge_ids;
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const bool exists = first + i < end_;
      next_[i] = {first + i, exists ? ptx::read_index(columns + i) : -1, exists ? first + i : -1};
      if (NeedsIds && exists && ids != nullptr) next_[i].id = ptx::read_index(ids + first + i);
    }
  }

  const GraphIndex& index_;
  int end_;
  Edges next_;
};

}  // namespace kernels
