// Goes through a piece's edges a batch at a time, reading the next batch's ids while this one's features arrive.
//
// With self-loops, a node's first piece begins with one that the index does not list, and those that it lists are off.
#pragma once

#include "attention/destination.cuh"
#include "graph/index.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// Past the end of a piece, `column` and `id` are negative. A self-loop that is replaced keeps only its `id`.
struct Edge {
  int place;  ///< In the index.
  int column;
  int id;

  bool exists() const { return column >= 0; }
};

/// Split rows lie in the order of their slots.
inline bool is_first_of_row(const GraphIndex& index, const Piece& piece) {
  if (piece.slot < 0) return true;
  int low = 0;
  for (int count = index.split_count; count > 1; count -= count / 2) {
    if (ptx::read_index(&index.split_rows[low + count / 2].begin) <= piece.slot) low += count / 2;
  }
  return ptx::read_index(&index.split_rows[low].begin) == piece.slot;
}

template <class Config, bool NeedsIds>
class EdgeWalk {
  static constexpr int batch = Config::batch;
  static constexpr int readers = smaller(Config::lanes, batch);  ///< The lanes of a team that share out the reading.

 public:
  /// It reads only the index, and so may come before the wait for the previous kernel.
  EdgeWalk(const AttentionArguments& arguments, const Piece& piece)
      : index_(arguments.index), loops_(arguments.operands.loops), piece_(piece), begin_(piece.begin) {
    if (Config::self_loops && piece.row >= 0 && piece.row < loops_.count && is_first_of_row(index_, piece)) --begin_;
    fetch(begin_);
  }

  bool is_empty() const { return begin_ == piece_.end; }

  /// A warp's teams shuffle together, so all make as many calls as the longest needs. Pieces are sorted by length.
  template <class Visit>
  void for_each_batch(Visit visit) {
    const int longest = static_cast<int>(ptx::warp_maximum(piece_.end - begin_));
#pragma unroll 1
    for (int done = 0; done < longest; done += batch) {
      const int first = begin_ + done;
      Edge edges[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        edges[i] = {first + i, shared_out(columns_, i), NeedsIds ? shared_out(ids_, i) : -1};
        if (Config::self_loops && edges[i].column == piece_.row) edges[i].column = -1;
      }
      if (is_added(first)) edges[0] = {loops_.first_id + piece_.row, piece_.row, loops_.first_id + piece_.row};
      fetch(first + batch);
      visit(edges);
    }
  }

 private:
  static int shared_out(const int* read, int i) {
    if constexpr (readers == 1) return read[i];
    return static_cast<int>(ptx::shuffle(read[i / readers], ptx::thread_index() / readers * readers + i % readers));
  }

  bool is_added(int place) const { return Config::self_loops && place < piece_.begin; }

  void fetch(int first) {
#pragma unroll
    for (int i = 0; i < batch / readers; ++i) {
      const int place = first + i * readers + ptx::thread_index() % readers;
      const bool is_listed = place < piece_.end && !is_added(place);
      columns_[i] = is_listed ? ptx::read_index(index_.columns + place) : -1;
      ids_[i] = is_listed ? place : -1;
      if (NeedsIds && is_listed && index_.edge_ids != nullptr) ids_[i] = ptx::read_index(index_.edge_ids + place);
    }
  }

  const GraphIndex& index_;
  const SelfLoops& loops_;
  Piece piece_;
  int begin_;
  int columns_[batch / readers];
  int ids_[batch / readers];
};

}  // namespace kernels
