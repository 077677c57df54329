// Running sums. A block owns a run of values, and a warp a stretch of it, which it takes 32 at a time.
#pragma once

#include "graph/sort_arguments.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void scan(const Scan& job) {
  constexpr int rounds = Scan::run / Scan::threads;
  const int lane = ptx::thread_index() % warp_size;
  const int warp = ptx::thread_index() / warp_size;
  const int first = ptx::block_index() * Scan::run + warp * rounds * warp_size + lane;

  int values[rounds];
#pragma unroll
  for (int i = 0; i < rounds; ++i)
    values[i] = first + i * warp_size < job.count ? job.values[first + i * warp_size] : 0;

  int warp_sum = 0;
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    int through_own = values[i];
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
      const int earlier = static_cast<int>(ptx::shuffle(through_own, lane - distance));
      if (lane >= distance) through_own += earlier;
    }
    values[i] = warp_sum + through_own - values[i];
    warp_sum += static_cast<int>(ptx::shuffle(through_own, warp_size - 1));
  }

  auto& warp_sums = ptx::shared_memory<int[Scan::threads / warp_size]>();
  if (lane == 0) warp_sums[warp] = warp_sum;
  ptx::sync_block();
  int start = job.run_starts != nullptr ? job.run_starts[ptx::block_index()] : 0;
  for (int other = 0; other < warp; ++other) start += warp_sums[other];

  if (job.run_sums != nullptr) {
    if (ptx::thread_index() == Scan::threads - 1) job.run_sums[ptx::block_index()] = start + warp_sum;
    return;
  }
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    if (first + i * warp_size <= job.count) job.values[first + i * warp_size] = start + values[i];
  }
}

}  // namespace kernels
