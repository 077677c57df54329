// Gathers two operands' rows for a piece's columns into a ring of stages, `step` columns at a time.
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
class WindowRing {
  using Row = SharedRow<Config>;
  static constexpr int row_lanes = 8;
  static constexpr int rows_at_once = Config::threads / row_lanes;
  static constexpr int steps_per_tile = Tile::width / Config::step;

 public:
  /// The first operand's rows, and then the second's.
  using Stage = Row[2 * Config::step];
  static_assert(sizeof(Stage) * Config::stages <= Config::shared_bytes);

  /// It reads only the index, and so may come before the wait for the previous kernel.
  WindowRing(const GraphIndex& index, const Piece& piece, int head, const Features& first, const Features& second)
      : tiles_(index.tiles + piece.begin),
        steps_((piece.end - piece.begin) * steps_per_tile),
        head_(head),
        first_(first),
        second_(second) {
    read_columns(0);
#pragma unroll
    for (int i = 0; i < window_rows / rows_at_once; ++i) own_rows_[i] = row_of<Config>(index, piece, own_place(i));
  }

  /// Starts the first steps, and returns the window's own rows of `own`. They last until `for_each_step`.
  const Row* start(const Features& own) {
    Row* rows = stage(Config::stages - 1);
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

  /// Calls `visit(first, second, edges)`, where `edges[h][r]` is as in a Tile.
  template <class Visit>
  void for_each_step(Visit visit) {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      ptx::wait_for_copies<Config::stages - 2>();
      ptx::sync_block();
      fetch(step + Config::stages - 1);
      const Row* rows = stage(step % Config::stages);
      visit(rows, rows + Config::step, tiles_[step / steps_per_tile].edges + step % steps_per_tile);
    }
  }

 private:
  static Row* stage(int index) { return ptx::shared_memory<Stage[Config::stages]>()[index]; }
  static int own_place(int i) { return i * rows_at_once + ptx::thread_index() / row_lanes; }

  void read_columns(int step) {
    if (step >= steps_) return;
    const int* columns = tiles_[step / steps_per_tile].columns + step % steps_per_tile * Config::step;
#pragma unroll
    for (int i = 0; i < Config::step / rows_at_once; ++i) columns_[i] = ptx::read_index(columns + own_place(i));
  }

  void fetch(int step) {
    if (step < steps_) {
      Row* rows = stage(step % Config::stages);
#pragma unroll
      for (int i = 0; i < Config::step / rows_at_once; ++i) {
        copy_row(rows[own_place(i)], first_, columns_[i]);
        copy_row(rows[Config::step + own_place(i)], second_, columns_[i]);
      }
      read_columns(step + 1);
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
  int columns_[Config::step / rows_at_once] = {};
};

}  // namespace kernels
