// Gathers two operands' rows for a piece's columns into the stages of a pipeline, `step` columns at a time.
#pragma once

#include "attention/destination.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// One head of one node in shared memory, with zeros up to a multiple of 16. The odd length spreads eight of them over
/// all banks.
template <class Config>
struct SharedRow {
  static constexpr int chunks = 2 * ceil_div(Config::d, 16);
  Words4 at[chunks + 1];
};

template <class Config>
class WindowPipeline {
  using Row = SharedRow<Config>;
  static constexpr int row_lanes = 8;
  static constexpr int rows_at_once = Config::threads / row_lanes;
  static constexpr int steps_per_tile = Tile::width / Config::step;

 public:
  struct Stage {
    Row rows[2 * Config::step];                 ///< The first operand's, and then the second's.
    u32 edges[Config::step / 32][window_rows];  ///< As in a Tile.
  };
  static_assert(sizeof(Stage) * Config::stages <= Config::shared_bytes);

  /// It reads only the index, and so may come before the wait for the previous kernel.
  WindowPipeline(const GraphIndex& index, const Piece& piece, int head, const Features& first, const Features& second)
      : tiles_(index.tiles + piece.begin),
        steps_((piece.end - piece.begin) * steps_per_tile),
        head_(head),
        first_(first),
        second_(second) {
    if (steps_ > 0) read_columns(0);
#pragma unroll
    for (int i = 0; i < window_rows / rows_at_once; ++i) own_rows_[i] = row_of<Config>(index, piece, own_place(i));
  }

  /// Starts the first steps, and returns the window's own rows of `own`. They last until `for_each_step`.
  const Row* start(const Features& own) {
    Row* rows = stage(Config::stages - 1).rows;
#pragma unroll
    for (int i = 0; i < window_rows / rows_at_once; ++i)
      copy_row(rows[own_place(i)], own, own_rows_[i], own_rows_[i] >= 0);
    ptx::commit_copies();
#pragma unroll
    for (int step = 0; step < Config::stages - 1; ++step) fetch(step);
    ptx::wait_for_copies<Config::stages - 1>();
    ptx::sync_block();
    return rows;
  }

  /// Calls `visit(first, second, edges)`.
  template <class Visit>
  void for_each_step(Visit visit) {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      ptx::wait_for_copies<Config::stages - 2>();
      ptx::sync_block();
      fetch(step + Config::stages - 1);
      Stage& ready = stage(step % Config::stages);
      visit(ready.rows, ready.rows + Config::step, ready.edges);
    }
  }

 private:
  using Columns = Vector<int, Config::step / rows_at_once>;

  static Stage& stage(int index) { return ptx::shared_memory<Stage[Config::stages]>()[index]; }
  static int own_place(int i) { return i * rows_at_once + ptx::thread_index() / row_lanes; }

  void read_columns(int step) {
    const int* columns = tiles_[step / steps_per_tile].columns + step % steps_per_tile * Config::step;
#pragma unroll
    for (int i = 0; i < Config::step / rows_at_once; ++i) next_columns_.at[i] = ptx::read_index(columns + own_place(i));
  }

  /// A plain load returns only after the copies that came before it, so the next columns are read first, and the edges
  /// are copied too.
  void fetch(int step) {
    if (step < steps_) {
      const Columns columns = next_columns_;
      read_columns(smaller(step + 1, steps_ - 1));
      Stage& to = stage(step % Config::stages);
#pragma unroll
      for (int i = 0; i < Config::step / rows_at_once; ++i) {
        copy_row(to.rows[own_place(i)], first_, columns.at[i]);
        copy_row(to.rows[Config::step + own_place(i)], second_, columns.at[i]);
      }
      const int chunk = ptx::thread_index();
      const auto* edges = reinterpret_cast<const Words4*>(tiles_[step / steps_per_tile].edges[step % steps_per_tile]);
      if (chunk < sizeof(to.edges) / sizeof(Words4))
        ptx::copy_async(reinterpret_cast<Words4*>(to.edges) + chunk, edges + chunk, 16);
    }
    ptx::commit_copies();
  }

  void copy_row(Row& to, const Features& from, int node, bool is_node = true) const {
    const int lane = ptx::thread_index() % row_lanes;
    const Features own = {from.data + 2 * head_ * Config::d + lane * sizeof(Words4), from.stride_bytes};
#pragma unroll
    for (int first = 0; first < Row::chunks; first += row_lanes) {
      if (first + row_lanes > Row::chunks && first + lane >= Row::chunks) continue;
      const bool exists = is_node && (Config::d % 16 == 0 || first + lane < Config::d / 8);
      ptx::copy_async(to.at + first + lane, exists ? own.of(node) + first * sizeof(Words4) : from.data,
                      exists ? 16 : 0);
    }
  }

  const Tile* tiles_;
  int steps_;
  int head_;
  const Features& first_;
  const Features& second_;
  int own_rows_[window_rows / rows_at_once];
  Columns next_columns_ = {};
};

}  // namespace kernels
