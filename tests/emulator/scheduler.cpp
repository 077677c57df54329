#include "tests/emulator/scheduler.hpp"

#include <algorithm>
#include <exception>
#include <numeric>
#include <string>

#include "support/integers.hpp"
#include "tests/emulator/fault.hpp"

namespace nmgen::emulator {

const Place* instructions::running = nullptr;

namespace {

/// What a fiber threw, on its way to the scheduler's stack.
std::exception_ptr thrown;

template <class T>
void shuffle(std::vector<T>& items, Random& random) {
  for (int left = static_cast<int>(items.size()); left > 1; --left)
    std::swap(items[left - 1], items[random.below(left)]);
}

std::string describe(const Instruction& instruction) {
  return fmt::format("{} ({}:{})", instruction.name, instruction.site.file, instruction.site.line);
}

void check_limits(const Launch& launch) {
  constexpr int largest_cluster = 8;
  const Kernel& kernel = launch.kernel;
  const auto require = [&](std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
      fault("{}: a launch has {} to {} {}, not {}", kernel.name, least, most, what, value);
  };
  require("threads", kernel.threads, 1, launch.object.most_threads());
  require("bytes of shared memory", kernel.shared_bytes, 0, launch.target.shared_bytes());
  require("blocks in a cluster", kernel.cluster, 1, launch.target.has_clusters() ? largest_cluster : 1);
  require("blocks", launch.blocks, 0, INT32_MAX);
  if (launch.blocks % kernel.cluster != 0) {
    fault("{}: {} blocks are not a multiple of the cluster's {}", kernel.name, launch.blocks, kernel.cluster);
  }
  if (launch.arguments.size() < launch.object.argument_bytes()) {
    fault("{}: it takes {} bytes of arguments, not {}", kernel.name, launch.object.argument_bytes(),
          launch.arguments.size());
  }
}

void end_block(const Block& block) {
  for (const auto& [offset, barrier] : block.mbarriers) {
    if (barrier.started_bytes != 0) fault("the block ends with a load in flight, on the barrier at byte {}", offset);
  }
  if (block.cluster.launch.kernel.pdl && !block.previous_kernel_done) {
    fault("the block ends without wait_for_previous_kernel, so the next kernel could overtake the previous one");
  }
}

void end_thread(Thread& thread) {
  if (!thread.copies.idle()) fault("the thread ends with a copy_async in flight");
  if (!thread.stores.idle()) fault("the thread ends before its tma_store has read shared memory");
  if (!thread.warp.products.idle()) fault("the thread ends with a wgmma in flight");
  thread.exited = true;

  Cluster& cluster = thread.cluster();
  --cluster.live_threads;
  if (thread.cluster_arrivals > cluster.phase) --cluster.arrived_threads;
  cluster.end_phase_if_all_arrived();
  if (--thread.warp.live_lanes == 0 && --thread.own_block().live_warps == 0) end_block(thread.own_block());
}

void run_thread(void* erased) {
  Thread& thread = *static_cast<Thread*>(erased);
  const Launch& launch = thread.cluster().launch;
  try {
    launch.object.enter(launch.arguments.data());
    thread.instruction.name = nullptr;
    end_thread(thread);
  } catch (...) {
    thrown = std::current_exception();
  }
}

void add_block(Cluster& cluster, int index, Random& random) {
  const Kernel& kernel = cluster.launch.kernel;
  Block& block =
      cluster.blocks.emplace_back(Block{cluster, index, index % kernel.cluster, SharedMemory(kernel.shared_bytes)});
  block.last_stores.resize(ceil_div(kernel.shared_bytes, Block::store_grain));
  block.live_warps = static_cast<int>(ceil_div(kernel.threads, warp_size));

  // A kernel that moves registers starts with all that its launch bounds allow.
  constexpr int register_file = 64 << 10;
  const int registers =
      std::min(256, register_file / (block.cluster.launch.object.resident() * block.live_warps * warp_size) / 8 * 8);

  for (int i = 0; i < kernel.threads; ++i) {
    if (i % warp_size == 0) block.warps.push_back({.block = block, .registers = registers});
    Warp& warp = block.warps.back();
    Thread& thread = cluster.threads.emplace_back(warp, run_thread);
    const auto stack = reinterpret_cast<u64>(thread.fiber.stack().data());
    static_cast<Place&>(thread) = {i,
                                   index,
                                   static_cast<int>(cluster.launch.blocks),
                                   block.shared.data(),
                                   stack,
                                   stack + thread.fiber.stack().size()};
    warp.lanes.push_back(&thread);
    ++warp.live_lanes;
    ++cluster.live_threads;
  }
  for (Warp& warp : block.warps) shuffle(warp.lanes, random);
}

[[noreturn]] void report_fault(const Thread& thread) {
  try {
    std::rethrow_exception(std::exchange(thrown, nullptr));
  } catch (const DeviceFault& cause) {
    fault("{}: block {}, warp {}, lane {}{}: {}", thread.cluster().launch.kernel.name, thread.block,
          thread.thread / warp_size, thread.lane(),
          thread.instruction.name ? ", in " + describe(thread.instruction) : "", cause.what());
  }
}

[[noreturn]] void report_deadlock(const Cluster& cluster) {
  std::string report;
  std::string last_place;
  for (const Thread& thread : cluster.threads) {
    if (thread.lane() == 0) last_place.clear();
    if (thread.exited || describe(thread.instruction) == last_place) continue;
    last_place = describe(thread.instruction);
    report += fmt::format("\n  block {}, warp {}, from lane {}, waits in {}", thread.block, thread.thread / warp_size,
                          thread.lane(), last_place);
  }
  fault("{}: deadlock{}", cluster.launch.kernel.name, report);
}

/// Runs a warp as far as it can go, which is the order most likely to show a missing barrier. Says whether it moved.
bool advance(const Warp& warp) {
  for (bool moved = false;; moved = true) {
    bool any_ran = false;
    for (Thread* thread : warp.lanes) {
      if (!thread->can_run()) continue;
      any_ran = true;
      instructions::running = thread;
      thread->fiber.resume();
      if (thrown) report_fault(*thread);
    }
    if (!any_ran) return moved;
  }
}

void run_cluster(const Launch& launch, int first_block, Random& random) {
  Cluster cluster{launch};
  std::vector<const Warp*> warps;
  for (int rank = 0; rank < launch.kernel.cluster; ++rank) {
    add_block(cluster, first_block + rank, random);
    for (const Warp& warp : cluster.blocks.back().warps) warps.push_back(&warp);
  }
  while (cluster.live_threads > 0) {
    shuffle(warps, random);
    bool moved = false;
    for (const Warp* warp : warps) moved |= advance(*warp);
    if (!moved) report_deadlock(cluster);
  }
}

}  // namespace

void run_grid(const Launch& launch, Random& random) {
  check_limits(launch);
  std::vector<int> clusters(launch.blocks / launch.kernel.cluster);
  std::iota(clusters.begin(), clusters.end(), 0);
  shuffle(clusters, random);
  for (const int cluster : clusters) run_cluster(launch, cluster * launch.kernel.cluster, random);
}

}  // namespace nmgen::emulator
