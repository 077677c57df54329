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

template <class Config, bool NeedsIds>
class EdgeWalk {
  static constexpr int batch = Config::batch;
  static constexpr int readers = smaller(Config::lanes, batch);  ///< The lanes of a team that share out the reading.

 public:
  /// It reads only the index, and so may come before the wait for the previous kernel.
  EdgeWalk(const GraphIndex& index, const Piece& piece) : index_(index), begin_(piece.begin), end_(piece.end) {
    fetch(begin_);
  }

  /// A warp's teams shuffle together, so all make as many calls as the longest needs. Pieces are sorted by length.
  template <class Visit>
  void for_each_batch(Visit visit) {
    const int longest = static_cast<int>(ptx::warp_maximum(end_ - begin_));
#pragma unroll 1
    for (int done = 0; done < longest; done += batch) {
      const int first = begin_ + done;
      Edge edges[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i)
        edges[i] = {first + i, shared_out(columns_, i), NeedsIds ? shared_out(ids_, i) : -1};
      fetch(first + batch);
      visit(edges);
    }
  }

 private:
  static int shared_out(const int* read, int i) {
    if constexpr (readers == 1) return read[i];
    return static_cast<int>(ptx::shuffle(read[i / readers], ptx::thread_index() / readers * readers + i % readers));
  }

  void fetch(int first) {
#pragma unroll
    for (int i = 0; i < batch / readers; ++i) {
      const int place = first + i * readers + ptx::thread_index() % readers;
      columns_[i] = place < end_ ? ptx::read_index(index_.columns + place) : -1;
      ids_[i] = place < end_ ? place : -1;
      if (NeedsIds && place < end_ && index_.edge_ids != nullptr) ids_[i] = ptx::read_index(index_.edge_ids + place);
    }
  }

  const GraphIndex& index_;
  int begin_;
  int end_;
  int columns_[batch / readers];
  int ids_[batch / readers];
};

}  // namespace kernels
