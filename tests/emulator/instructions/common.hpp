// What several instructions need.
#pragma once

#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine.hpp"

namespace nmgen::emulator::instructions {

/// The running thread, which is now in this instruction as far as a fault or deadlock is concerned.
inline Thread& enter(const char* name, Site site) {
  Thread& thread = running_thread();
  thread.instruction = {name, site};
  return thread;
}

/// The same, for an instruction that came with sm_90.
Thread& enter_from_sm90(const char* name, Site site);

void check_target_has_fp8(const Thread& thread);

/// Block `rank` of the cluster. Faults unless it is known to have started, and has not ended.
Block& peer(const Thread& thread, int rank);

/// The barrier of `block` that lies where `own` does in the thread's block.
Mbarrier& barrier_in(Block& block, const Thread& thread, const void* own);

/// Faults if the previous kernel may still be running.
void check_previous_kernel_is_done(const Thread& thread, std::string_view access);
void check_early_read(const Thread& thread, const void* from);

/// Which lanes a collective instruction needs.
enum class Lanes {
  live,          ///< Those that have not exited, from any line with this instruction.
  live_aligned,  ///< The same, from one line.
  all_aligned,
};

/// Waits for the warp's other lanes. Returns true in one of them, which runs on before any other does.
bool gather_lanes(Thread& thread, Lanes lanes, void* operands);

/// Meets the warp's other lanes, and calls `execute` once with the operands of all, null for those that have exited.
template <class Operands, class Execute>
void meet(Thread& thread, Lanes lanes, Operands& operands, Execute execute) {
  if (!gather_lanes(thread, lanes, &operands)) return;
  PerLane<Operands*> all;
  for (int lane = 0; lane < warp_size; ++lane) all[lane] = static_cast<Operands*>(thread.warp.operands[lane]);
  execute(all);
}

}  // namespace nmgen::emulator::instructions
