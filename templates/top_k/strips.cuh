// Top-k attention on the tensor cores. A block is one warp, and owns a piece whose heads are the 16 rows of its strip
// (attention/windows/strip.cuh). Each step gathers the keys and values of some slots, once for all those heads.
#pragma once

#include "attention/windows.cuh"
#include "top_k/piece.cuh"

namespace kernels {

template <class Config>
class SlotPipeline {
  using Row = SharedRow<Config>;
  static constexpr int row_lanes = 8;
  static constexpr int rows_at_once = warp_size / row_lanes;
  static constexpr int own_slots = Config::step / rows_at_once;

 public:
  /// Padding leaves zeros.
  struct Stage {
    Row keys[Config::step];
    Row values[Config::step];
    int exists[Config::step];
  };
  static_assert(sizeof(Stage) * Config::stages <= Config::shared_bytes);

  SlotPipeline(const TopKOperands& operands, const TopKPiece<Config>& piece)
      : operands_(operands), piece_(piece), steps_(ceil_div(piece.slots, Config::step)) {}

  /// Starts the first steps, and returns the heads' queries. They last until `for_each_step`.
  const Row* start() {
    read_ids(0);
    Row* queries = stage(Config::stages - 1).keys;
#pragma unroll
    for (int i = 0; i < 16 / rows_at_once; ++i) {
      const bool exists = own_place(i) < piece_.heads;
      copy_row(queries[own_place(i)], piece_.own(operands_.q, exists ? own_place(i) : 0), exists ? piece_.query : -1);
    }
    ptx::commit_copies();
#pragma unroll
    for (int step = 0; step < Config::stages - 1; ++step) fetch(step);
    ptx::wait_for_copies<Config::stages - 1>();
    ptx::sync_warp();
    return queries;
  }

  template <class Visit>
  void for_each_step(Visit visit) {
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      ptx::wait_for_copies<Config::stages - 2>();
      ptx::sync_warp();
      fetch(step + Config::stages - 1);
      visit(stage(step % Config::stages));
    }
  }

 private:
  static Stage& stage(int index) { return ptx::shared_memory<Stage[Config::stages]>()[index]; }
  static int own_place(int i) { return i * rows_at_once + ptx::thread_index() / row_lanes; }

  void read_ids(int step) {
#pragma unroll
    for (int i = 0; i < own_slots; ++i) next_ids_[i] = piece_.id(step * Config::step + own_place(i));
  }

  /// A plain load returns only after the copies that came before it, so the next ids are read first.
  void fetch(int step) {
    if (step < steps_) {
      int keys[own_slots];
#pragma unroll
      for (int i = 0; i < own_slots; ++i) keys[i] = operands_.sizes.key_of(next_ids_[i]);
      read_ids(step + 1);
      Stage& to = stage(step % Config::stages);
#pragma unroll
      for (int i = 0; i < own_slots; ++i) {
        copy_row(to.keys[own_place(i)], piece_.shared(operands_.k), keys[i]);
        copy_row(to.values[own_place(i)], piece_.shared(operands_.v), keys[i]);
        if (ptx::thread_index() % row_lanes == 0) to.exists[own_place(i)] = keys[i] >= 0 ? 1 : 0;
      }
    }
    ptx::commit_copies();
  }

  /// Zeros if `token` is negative.
  static void copy_row(Row& to, const Features& from, int token) {
    const auto* chunks = reinterpret_cast<const Words4*>(from.of(larger(token, 0)));
#pragma unroll
    for (int first = 0; first < Row::chunks; first += row_lanes) {
      const int chunk = first + ptx::thread_index() % row_lanes;
      const bool is_in_head = chunk < Config::d / 8;
      if (chunk >= Row::chunks) continue;
      ptx::copy_async(to.at + chunk, chunks + (is_in_head ? chunk : 0), token >= 0 && is_in_head ? 16 : 0);
    }
  }

  const TopKOperands& operands_;
  const TopKPiece<Config>& piece_;
  int steps_;
  typename Config::Id next_ids_[own_slots];
};

template <class Config>
void strips_forward(const TopKArguments& arguments) {
  const TopKPiece<Config> piece(arguments, ptx::block_index());
  SlotPipeline<Config> pipeline(arguments.operands, piece);
  ptx::wait_for_previous_kernel();

  const Queries<Config> queries(pipeline.start());
  WindowRows<Config> rows;
  pipeline.for_each_step([&](const typename SlotPipeline<Config>::Stage& stage) {
    const auto exists = [&](int /*row*/, int column) { return stage.exists[window_column(column)] != 0; };
    rows.add_step(queries.times(stage.keys), arguments.operands.scale, exists, stage.values);
  });

#pragma unroll
  for (int own = 0; own < (Config::tile > 8 ? 2 : 1); ++own) {
    rows.join_lanes(own);
    if (window_row(own) < piece.heads) rows.store(own, piece.destination(window_row(own)));
  }
}

}  // namespace kernels
