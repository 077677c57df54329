// Keeps the ring full, tile after tile. The producer's first thread loads the weights.
#pragma once

#include "linear/warpgroup/ring.cuh"

namespace kernels {

template <class Config>
class Producer {
  using Weights = typename Config::Weights;
  using Schedule = TileSchedule<Config>;
  using WeightShare = AtomShare<Weights, Stages<Config>::strips, Schedule::token_peers>;

 public:
  Producer(const WarpgroupArguments& arguments, Stages<Config>& stages, StageBarriers<Config>& barriers)
      : arguments_(arguments), stages_(stages), barriers_(barriers) {}

  void run() {
    // The first of constant weights are on their way while the previous kernel ends.
    int head_start = arguments_.call.constant_weights ? smaller(Config::stages, Schedule::steps) : 0;
    if (head_start == 0) ptx::wait_for_previous_kernel();
    schedule_.for_each_tile(arguments_.call.m, [&](int row, int token) {
      const WeightShare weights(arguments_.weights, ceil_div(Config::n, AtomLayout::rows), row / AtomLayout::rows,
                                schedule_.token_peer);
      XLoader<Config> x(arguments_, schedule_, row, token);
      const int bytes = weights.arriving_rows * Weights::atom_bytes + x.counted_bytes();
#pragma unroll 1
      for (int step = 0; step < head_start; ++step) open_stage(step, bytes, weights, step);
      if (head_start > 0) ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int step = 0; step < Schedule::steps; ++step, cursor_.advance()) {
        if (step >= head_start) {
          wait_until_empty();
          open_stage(cursor_.stage, bytes, weights, step);
        }
        x.load(stages_.x[cursor_.stage], step, &barriers_.full[cursor_.stage]);
      }
      head_start = 0;
    });
    if constexpr (Schedule::partners > 1) {
      // The block must outlast its partners' arrivals at its barriers.
#pragma unroll 1
      for (int i = 0; i < Config::stages; ++i, cursor_.advance()) wait_until_empty();
    }
  }

 private:
  void wait_until_empty() const { ptx::wait(&barriers_.empty[cursor_.stage], cursor_.parity ^ 1); }

  /// Announces the stage's bytes, and loads its weights.
  void open_stage(int stage, int bytes, const WeightShare& share, int step) const {
    if (ptx::thread_index() % XLoader<Config>::threads != 0) return;
    ptx::arrive_expecting(&barriers_.full[stage], bytes);
    share.load_step(stages_.atoms[stage][share.first], schedule_.step_of_k(step), &barriers_.full[stage],
                    [&](int peer) { return schedule_.rank_of_token_peer(peer); });
  }

  const WarpgroupArguments& arguments_;
  Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  const Schedule schedule_;
  RingCursor<Config::stages> cursor_;
};

}  // namespace kernels
