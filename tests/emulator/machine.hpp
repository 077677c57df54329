// The state of a running cluster, which the scheduler and the instructions share.
#pragma once

#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "generator/source.hpp"
#include "generator/target.hpp"
#include "tests/emulator/async_groups.hpp"
#include "tests/emulator/box.hpp"
#include "tests/emulator/fiber.hpp"
#include "tests/emulator/instructions.cuh"
#include "tests/emulator/kernel_object.hpp"
#include "tests/emulator/shared_memory.hpp"
#include "tests/emulator/tensor_core.hpp"

namespace nmgen::emulator {

using kernels::warp_size;

struct Launch {
  const Kernel& kernel;
  const KernelObject& object;
  const Target& target;
  int64_t blocks;
  std::span<const std::byte> arguments;
  std::vector<std::span<const std::byte>> pending_writes;  ///< Of the previous kernel.
};

struct Instruction {
  const char* name = nullptr;
  Site site;
};

struct AsyncCopy {
  void* to;
  const void* from;
  int bytes;

  void land() const {
    std::memset(to, 0, sizeof(Words4));
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
};

struct AsyncProduct {
  WeightTile weights;
  PerLane<void*> sums;
  XDescriptor x;
  std::optional<u64> weights_descriptor;  ///< Moved on to this warp's rows. None for weights in registers.
  PerLane<const Words4*> fragments;       ///< Where those were. They may be gone, and are never read again.
  PerLane<Words4> weights_at_issue;
  bool is_fresh;
  std::vector<WeightTile::Activations> x_at_issue;  ///< For every eight tokens.
};

struct SentValue {
  size_t offset;
  int bytes;
  Words4 value;
};

/// A `Barrier` in shared memory.
struct Mbarrier {
  int arrivals = 0;  ///< In each phase.
  int arrived = 0;
  int announced_bytes = 0;
  int started_bytes = 0;
  std::vector<Box> boxes;  ///< In flight, as are the values and the copies.
  std::vector<SentValue> values;
  std::vector<AsyncCopy> copies;
  u32 parity = 0;
};

/// One of a block's 16 hardware barriers.
struct NamedBarrier {
  int threads = 0;  ///< As those that have arrived gave it.
  int arrived_warps = 0;
  u64 phase = 0;
};

struct Thread;
struct Warp;
struct Block;
struct Cluster;

/// A store to shared memory. TMA sees it once its thread has published again.
struct SharedStore {
  const Thread* thread = nullptr;
  int publications = 0;
};

struct Thread : Place {
  Thread(Warp& own_warp, void (*body)(void*)) : warp(own_warp), fiber(body, this) {}

  int lane() const { return thread % warp_size; }
  Block& own_block() const;
  Cluster& cluster() const;

  /// Lets others run until `condition()` holds.
  template <class Condition>
  void wait_until(const Condition& condition) {
    if (condition()) return;
    awaited = &condition;
    holds = [](const void* erased) { return (*static_cast<const Condition*>(erased))(); };
    fiber.suspend();
  }
  bool can_run() const { return !exited && (awaited == nullptr || holds(awaited)); }

  Warp& warp;
  Fiber fiber;
  const void* awaited = nullptr;
  bool (*holds)(const void*) = nullptr;
  bool exited = false;
  Instruction instruction;  ///< The one that it is in, if any.

  AsyncGroups<AsyncCopy> copies;
  AsyncGroups<Box> stores;
  int publications = 0;
  u64 votes = 0;
  u64 cluster_arrivals = 0;
  u64 cluster_waits = 0;
};

struct Warp {
  Block& block;
  std::vector<Thread*> lanes;  ///< In the order that they run in.
  int live_lanes = 0;

  /// The collective instruction that lanes are gathering at.
  Instruction meeting;
  int arrived_lanes = 0;
  PerLane<void*> operands{};
  u64 meetings = 0;

  AsyncGroups<AsyncProduct> products;
  bool products_begun = false;
  int registers = 0;  ///< For each lane.
};

struct Block {
  static constexpr int store_grain = 16;

  Cluster& cluster;
  int index;
  int rank;
  SharedMemory shared;
  std::vector<SharedStore> last_stores;  ///< To every `store_grain` bytes.
  std::deque<Warp> warps;
  int live_warps = 0;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<size_t, Mbarrier> mbarriers;  ///< By offset.
  std::array<u64, 2> last_true_votes{};  ///< Even and odd, since a thread may be one vote ahead of another.
  int spare_registers = 0;
  bool previous_kernel_done = false;
  bool peers_have_started = false;  ///< As far as this block can know.
};

struct Cluster {
  const Launch& launch;
  std::deque<Block> blocks;
  std::deque<Thread> threads;
  int live_threads = 0;
  int arrived_threads = 0;  ///< Live ones, in this phase of its barrier.
  u64 phase = 0;

  /// Threads that have exited count as arrived.
  void end_phase_if_all_arrived() {
    if (arrived_threads < live_threads) return;
    arrived_threads = 0;
    ++phase;
  }
};

inline Block& Thread::own_block() const { return warp.block; }
inline Cluster& Thread::cluster() const { return warp.block.cluster; }

inline Thread& running_thread() { return static_cast<Thread&>(const_cast<Place&>(*instructions::running)); }

}  // namespace nmgen::emulator
