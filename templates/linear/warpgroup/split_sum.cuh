// Adds the sums of the blocks that divide k. Each ends with its own share of the tokens, which every block sends it.
#pragma once

#include "linear/warpgroup/schedule.cuh"
#include "ptx/mbarrier.cuh"

namespace kernels {

template <class Config>
struct SplitSum {
  static constexpr int split = Config::split;
  static constexpr int own_tokens = Config::token_tile / split;
  static constexpr int groups = own_tokens / 8;
  static constexpr int threads = TileSchedule<Config>::turn_threads;
  using Sum = typename Config::Weights::Sum;
  using Four = Vector<Sum, 4>;

  using Sums = Sum[Config::slabs][Config::token_tile / 2];
  using OwnSums = Sum[Config::slabs][own_tokens / 2];

  /// It takes the place of the stages, once no block of the cluster uses them. Senders are counted on from the owner.
  struct Inbox {
    Four from[split > 1 ? split - 1 : 1][Config::slabs][groups][threads];
  };

  /// `arrived` counts one arrival. The order of the additions is fixed.
  static void add(const Sums& sums, Inbox& inbox, ptx::Barrier* arrived, OwnSums& own) {
    const TileSchedule<Config> schedule;
    const int thread = ptx::thread_index();
    if (thread == 0) ptx::arrive_expecting(arrived, sizeof(Inbox));
    ptx::arrive_at_cluster();
    ptx::wait_for_cluster();
#pragma unroll
    for (int owner = 0; owner < split; ++owner) {
      const auto four_of = [&](int slab, int group) { return &sums[slab][4 * (owner * groups + group)]; };
      if (owner == schedule.slice) {
        for_each_group([&](int slab, int group) {
#pragma unroll
          for (int i = 0; i < 4; ++i) own[slab][4 * group + i] = four_of(slab, group)[i];
        });
      } else {
        auto& slot = inbox.from[(schedule.slice + split - 1 - owner) % split];
        for_each_group([&](int slab, int group) {
          const Sum* four = four_of(slab, group);
          ptx::send_to_peer(&slot[slab][group][thread], schedule.rank_of_slice(owner),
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
