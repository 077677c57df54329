// Adds the sums of a block's warpgroups that took turns at the steps of k.
#pragma once

#include "linear/warpgroup/schedule.cuh"

namespace kernels {

template <class Config>
struct TurnSum {
  static constexpr int threads = TileSchedule<Config>::turn_threads;
  static constexpr int fours = Config::token_tile / 8;
  using Sum = typename Config::Weights::Sum;
  using Four = Vector<Sum, 4>;

  /// It takes the place of the stages.
  struct Scratch {
    Four from[Config::turns > 1 ? Config::turns - 1 : 1][fours][threads];
  };

  /// Returns true in the first turn, which is left with the total.
  static bool add(Sum (&sums)[Config::token_tile / 2], Scratch& scratch) {
    const int turn = TileSchedule<Config>::turn();
    const int thread = ptx::thread_index() % threads;
    meet();
    if (turn > 0) {
#pragma unroll
      for (int i = 0; i < fours; ++i) {
        scratch.from[turn - 1][i][thread] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
      }
    }
    meet();
    if (turn > 0) return false;
#pragma unroll
    for (int i = 0; i < (Config::turns - 1) * fours; ++i) {
      const Four four = scratch.from[i / fours][i % fours][thread];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i % fours * 4 + j] = sum_of(sums[i % fours * 4 + j], four.at[j]);
    }
    return true;
  }

 private:
  /// The lower barriers are the box writers'.
  static void meet() { ptx::sync_warps(1 + Config::warpgroups, Config::turns * threads); }
};

}  // namespace kernels
