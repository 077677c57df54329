// Reductions over k, where a block's warpgroups divide it (sliced-K) or a cluster's blocks do (split-K).
#pragma once

#include "linear/warpgroup/scheduler.cuh"
#include "ptx/mbarrier.cuh"

namespace kernels {

/// Adds the accumulators of a block's warpgroups that took turns at the steps of k.
template <class Config>
struct SlicedK {
  static constexpr int threads = TileScheduler<Config>::turn_threads;
  static constexpr int fours = Config::token_tile / 8;
  using Accumulator = typename Config::Weights::Accumulator;
  using Four = Vector<Accumulator, 4>;

  /// It takes the place of the stages.
  struct Scratch {
    Four from[Config::turns > 1 ? Config::turns - 1 : 1][fours][threads];
  };

  /// Returns true in the first turn, which is left with the total.
  static bool add(Accumulator (&accum)[Config::token_tile / 2], Scratch& scratch) {
    const int turn = TileScheduler<Config>::turn();
    const int thread = ptx::thread_index() % threads;
    meet();
    if (turn > 0) {
#pragma unroll
      for (int i = 0; i < fours; ++i) {
        scratch.from[turn - 1][i][thread] = {accum[4 * i], accum[4 * i + 1], accum[4 * i + 2], accum[4 * i + 3]};
      }
    }
    meet();
    if (turn > 0) return false;
#pragma unroll
    for (int i = 0; i < (Config::turns - 1) * fours; ++i) {
      const Four four = scratch.from[i / fours][i % fours][thread];
#pragma unroll
      for (int j = 0; j < 4; ++j) accum[i % fours * 4 + j] = sum_of(accum[i % fours * 4 + j], four.at[j]);
    }
    return true;
  }

 private:
  /// The lower barriers are the TMA stores'.
  static void meet() { ptx::sync_warps(1 + Config::warpgroups, Config::turns * threads); }
};

/// Adds the accumulators of the blocks that divide k. Each ends with its own share of the tokens, which every block
/// sends it.
template <class Config>
struct SplitK {
  static constexpr int split = Config::split;
  static constexpr int own_tokens = Config::token_tile / split;
  static constexpr int groups = own_tokens / 8;
  static constexpr int threads = TileScheduler<Config>::turn_threads;
  using Accumulator = typename Config::Weights::Accumulator;
  using Four = Vector<Accumulator, 4>;

  using Accum = Accumulator[Config::slabs][Config::token_tile / 2];
  using OwnAccum = Accumulator[Config::slabs][own_tokens / 2];

  /// It takes the place of the stages, once no block of the cluster uses them. Senders are counted on from the owner.
  struct Inbox {
    Four from[split > 1 ? split - 1 : 1][Config::slabs][groups][threads];
  };

  /// `arrived` counts one arrival. The order of the additions is fixed.
  static void add(const Accum& accum, Inbox& inbox, ptx::Barrier* arrived, OwnAccum& own) {
    const TileScheduler<Config> scheduler;
    const int thread = ptx::thread_index();
    if (thread == 0) ptx::arrive_expecting(arrived, sizeof(Inbox));
    ptx::arrive_at_cluster();
    ptx::wait_for_cluster();
#pragma unroll
    for (int owner = 0; owner < split; ++owner) {
      const auto four_of = [&](int slab, int group) { return &accum[slab][4 * (owner * groups + group)]; };
      if (owner == scheduler.slice) {
        for_each_group([&](int slab, int group) {
#pragma unroll
          for (int i = 0; i < 4; ++i) own[slab][4 * group + i] = four_of(slab, group)[i];
        });
      } else {
        auto& slot = inbox.from[(scheduler.slice + split - 1 - owner) % split];
        for_each_group([&](int slab, int group) {
          const Accumulator* four = four_of(slab, group);
          ptx::send_to_peer(&slot[slab][group][thread], scheduler.rank_of_slice(owner),
                            Four{four[0], four[1], four[2], four[3]}, arrived);
        });
      }
    }
    ptx::wait(arrived, 0);
#pragma unroll
    for (int sender = 0; sender < split - 1; ++sender) {
      for_each_group([&](int slab, int group) {
        const Four four = inbox.from[sender][slab][group][thread];
#pragma unroll
        for (int i = 0; i < 4; ++i) own[slab][4 * group + i] = sum_of(own[slab][4 * group + i], four.at[i]);
      });
    }
  }

 private:
  template <class Visit>
  static void for_each_group(Visit visit) {
#pragma unroll
    for (int i = 0; i < Config::slabs * groups; ++i) visit(i / groups, i % groups);
  }
};

}  // namespace kernels
