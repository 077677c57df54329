// The instructions of ptx/thread.cuh.
#include <algorithm>

#include "tests/emulator/instructions/common.hpp"

namespace nmgen::emulator::instructions {
namespace {

constexpr int whole_block = 0;

/// The hardware counts warps, and a warp that has exited holds up no barrier of the whole block.
void sync(Thread& thread, int number, int threads, bool waits = true) {
  Block& block = thread.own_block();
  NamedBarrier& barrier = block.named_barriers[number];
  const auto is_full = [&] {
    return barrier.arrived_warps == (threads == whole_block ? block.live_warps : threads / warp_size);
  };
  const auto release = [&] {
    barrier.arrived_warps = 0;
    ++barrier.phase;
  };

  u64 phase = 0;
  meet(thread, Lanes::live_aligned, phase, [&](const PerLane<u64*>& phases) {
    if (barrier.arrived_warps > 0 && barrier.threads != threads) {
      fault("it waits for {} threads, and others at barrier {} wait for {}", threads, number, barrier.threads);
    }
    for (u64* lane_phase : phases) {
      if (lane_phase != nullptr) *lane_phase = barrier.phase;
    }
    barrier.threads = threads;
    ++barrier.arrived_warps;
    if (is_full()) release();
  });
  if (!waits) return;
  thread.wait_until([&] { return barrier.phase != phase || is_full(); });
  if (barrier.phase == phase) release();
}

void sync_named(Thread& thread, int barrier, int threads, bool waits) {
  if (barrier < 1 || barrier > 15) fault("barriers run from 1 to 15, not to {}", barrier);
  if (threads <= 0 || threads % warp_size != 0) fault("{} threads are not whole warps", threads);
  sync(thread, barrier, threads, waits);
}

}  // namespace

void sync_warp(Site site) { gather_lanes(enter("sync_warp", site), Lanes::live, nullptr); }

void sync_block(Site site) { sync(enter("sync_block", site), 0, whole_block); }

bool any_in_block(bool condition, Site site) {
  Thread& thread = enter("any_in_block", site);
  Block& block = thread.own_block();
  const u64 vote = ++thread.votes;
  if (condition) block.last_true_votes[vote % 2] = vote;
  sync(thread, 0, whole_block);
  return block.last_true_votes[vote % 2] == vote;
}

void sync_warps(int barrier, int threads, Site site) {
  sync_named(enter("sync_warps", site), barrier, threads, /*waits=*/true);
}

void arrive_at_warps(int barrier, int threads, Site site) {
  sync_named(enter("arrive_at_warps", site), barrier, threads, /*waits=*/false);
}

u32 shuffle(u32 value, u32 lane, Site site) {
  struct Operands {
    u32 value, source, result;
  } own{value, lane % warp_size};
  meet(enter("shuffle", site), Lanes::live, own, [](const PerLane<Operands*>& lanes) {
    for (Operands* taker : lanes) {
      if (taker != nullptr) taker->result = lanes[taker->source] != nullptr ? lanes[taker->source]->value : ~u32{0};
    }
  });
  return own.result;
}

u32 lanes_with_same(u32 value, Site site) {
  struct Operands {
    u32 value, result;
  } own{value};
  meet(enter("lanes_with_same", site), Lanes::all_aligned, own, [](const PerLane<Operands*>& lanes) {
    for (Operands* taker : lanes) {
      for (int lane = 0; lane < warp_size; ++lane) taker->result |= u32{lanes[lane]->value == taker->value} << lane;
    }
  });
  return own.result;
}

u32 warp_maximum(u32 value, Site site) {
  meet(enter("warp_maximum", site), Lanes::all_aligned, value, [](const PerLane<u32*>& lanes) {
    const u32 largest = *std::ranges::max(lanes, {}, [](const u32* own) { return *own; });
    for (u32* own : lanes) *own = largest;
  });
  return value;
}

void wait_for_previous_kernel() { running_thread().own_block().previous_kernel_done = true; }

}  // namespace nmgen::emulator::instructions
