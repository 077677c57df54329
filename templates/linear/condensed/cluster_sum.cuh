// Adds the sums of the blocks of a cluster that divide k. The totals of warp w end in block `w % split`.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
struct ClusterSum {
  using Four = Vector<float, 4>;
  static constexpr int split = Config::split;
  static constexpr int owned_warps = Config::threads / warp_size / split;
  static constexpr int rows = Config::thread_rows;
  static constexpr int tokens = Config::token_tile / 8;

  /// It takes the place of the stages, once no block of the cluster uses them. Senders are counted on from the owner.
  struct Inbox {
    Four from[split > 1 ? split - 1 : 1][owned_warps][tokens * rows / 4][warp_size];
  };

  /// Before a barrier of the block.
  static void open(ptx::Barrier* arrived) {
    if (ptx::thread_index() != 0) return;
    ptx::initialize(arrived, 1);
    ptx::publish_barriers();
  }

  /// Returns whether this warp has the totals. The order of the additions is fixed.
  static bool add(float (&sums)[tokens][rows], Inbox& inbox, ptx::Barrier* arrived) {
    const int lane = ptx::thread_index() % warp_size;
    const int warp = ptx::thread_index() / warp_size;
    const int rank = ptx::block_index() % split;
    const int owner = warp % split;
    const auto for_each_four = [&](int sender, auto visit) {
#pragma unroll
      for (int i = 0; i < tokens * rows; i += 4) {
        visit(&sums[i / rows][i % rows], inbox.from[sender][warp / split][i / 4][lane]);
      }
    };

    if (ptx::thread_index() == 0) ptx::arrive_expecting(arrived, sizeof(Inbox));
    ptx::arrive_at_cluster();
    ptx::wait_for_cluster();
    if (owner != rank) {
      for_each_four((rank + split - 1 - owner) % split, [&](const float* own, Four& slot) {
        ptx::send_to_peer(&slot, owner, Four{own[0], own[1], own[2], own[3]}, arrived);
      });
      return false;
    }
    ptx::wait(arrived, 0);
#pragma unroll 1
    for (int sender = 0; sender < split - 1; ++sender) {
      for_each_four(sender, [](float* own, const Four sent) {
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] += sent.at[i];
      });
    }
    return true;
  }
};

}  // namespace kernels
