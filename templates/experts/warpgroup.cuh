// The tiles of the persistent warpgroup kernel, when it runs on segments. One tensor map covers all the experts'
// weights, and one all the rows of x, so the pipeline runs on from one expert into the next.
#pragma once

#include "experts/grouped.cuh"
#include "linear/warpgroup.cuh"

namespace kernels {

template <class Config>
requires is_grouped<Config>
struct ProductTiles<Config> {
  using Scheduler = TileScheduler<Config>;
  static_assert(Config::is_sorted && !Config::skips && Scheduler::token_peers == 1);

  static bool read_weights_once(const LinearArguments& /*call*/) { return Config::panel == 1; }

  template <class Visit>
  static void for_each(const WarpgroupArguments& arguments, const Scheduler& scheduler, Visit visit) {
    const SegmentList& list = static_cast<const GroupedWarpgroupArguments&>(arguments).list;
    const Rasterisation<Config::n, Config::row_tile * Scheduler::row_peers, 1, Config::panel> order(
        ptx::read_from_l2(list.count));
    const auto segment_of = [&](u32 index) {
      return ptx::read_from_l2(list.segments + (index < order.count() ? order[index].token : 0));
    };

    u32 index = ptx::block_index() / Scheduler::cluster;
    Segment next = segment_of(index);
#pragma unroll 1
    while (index < order.count()) {
      const Segment segment = next;
      const int row = order[index].row + scheduler.row_peer * Config::row_tile;
      index += ptx::block_count() / Scheduler::cluster;
      if (Scheduler::is_persistent) next = segment_of(index);  // It arrives during this tile.
      LinearArguments call = call_of_expert<Config>(arguments.call, segment.expert);
      call.m = segment.first + segment.tokens;
      if (ptx::thread_index() < Scheduler::turn_threads)
        prefetch_group_scales<Config, Scheduler::turn_threads>(call.weights, row);
      visit(call, row, segment.first, segment.expert * Config::expert_strips);
      if (!Scheduler::is_persistent) break;
    }
  }
};

}  // namespace kernels
