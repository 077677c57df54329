#include "tests/emulator/instructions/common.hpp"

#include <cstring>

namespace nmgen::emulator::instructions {
namespace {

bool same_text(const char* one, const char* other) { return one == other || std::strcmp(one, other) == 0; }

bool can_meet(const Instruction& one, const Instruction& other, Lanes lanes) {
  if (!same_text(one.name, other.name)) return false;
  return lanes == Lanes::live || (one.site.line == other.site.line && same_text(one.site.file, other.site.file));
}

}  // namespace

Thread& enter_from_sm90(const char* name, Site site) {
  Thread& thread = enter(name, site);
  const Target& target = thread.cluster().launch.target;
  if (!target.has_clusters()) fault("it needs sm_90 or later, not {}", target.arch_name());
  return thread;
}

void check_target_has_fp8(const Thread& thread) {
  const Target& target = thread.cluster().launch.target;
  if (!target.has_fp8()) fault("fp8 needs sm_89 or later, not {}", target.arch_name());
}

Block& peer(const Thread& thread, int rank) {
  auto& blocks = thread.cluster().blocks;
  if (rank < 0 || rank >= std::ssize(blocks)) fault("a cluster of {} has no rank {}", blocks.size(), rank);
  Block& block = blocks[rank];
  if (&block != &thread.own_block() && !thread.own_block().peers_have_started) {
    fault("block {} may not have started: no wait_for_cluster comes before this", block.index);
  }
  if (block.live_warps == 0) fault("block {} has ended", block.index);
  return block;
}

Mbarrier& barrier_in(Block& block, const Thread& thread, const void* own) {
  const size_t offset = thread.own_block().shared.check("a barrier", own, sizeof(u64), sizeof(u64));
  const auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end())
    fault("the barrier at byte {} of block {} is not initialised", offset, block.index);
  return found->second;
}

void check_previous_kernel_is_done(const Thread& thread, std::string_view access) {
  if (thread.cluster().launch.kernel.pdl && !thread.own_block().previous_kernel_done) {
    fault("{} in global memory comes before wait_for_previous_kernel", access);
  }
}

void check_early_read(const Thread& thread, const void* from) {
  const auto* byte = static_cast<const std::byte*>(from);
  for (const std::span<const std::byte> written : thread.cluster().launch.pending_writes) {
    if (byte >= written.data() && byte < written.data() + written.size()) {
      check_previous_kernel_is_done(thread, "a load of what the previous kernel writes");
    }
  }
}

bool gather_lanes(Thread& thread, Lanes lanes, void* operands) {
  Warp& warp = thread.warp;
  if (warp.arrived_lanes++ == 0) {
    warp.meeting = thread.instruction;
    warp.operands = {};
  } else if (!can_meet(warp.meeting, thread.instruction, lanes)) {
    fault("the warp has diverged: other lanes are in {} ({}:{})", warp.meeting.name, warp.meeting.site.file,
          warp.meeting.site.line);
  }
  warp.operands[thread.lane()] = operands;

  const u64 meeting = warp.meetings;
  thread.wait_until([&] { return warp.meetings != meeting || warp.arrived_lanes == warp.live_lanes; });
  if (warp.meetings != meeting) return false;
  if (lanes == Lanes::all_aligned && warp.live_lanes != warp_size)
    fault("it needs 32 lanes, and the warp has {}", warp.live_lanes);
  warp.arrived_lanes = 0;
  ++warp.meetings;
  return true;
}

}  // namespace nmgen::emulator::instructions
