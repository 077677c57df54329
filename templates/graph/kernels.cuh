// The kernels that build a graph's indices, besides loops over jobs: a scan, and a pass of a sort.
#pragma once

#include "graph/jobs.cuh"
#include "ptx/numbers.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// Running sums. A block owns a run of values, and a warp a stretch of it, which it takes 32 at a time.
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

/// A pass of a radix sort. A warp owns a run of keys and a counter for each digit. It takes 32 keys at a time, and
/// those with the same digit line up in the order of their lanes. So the sort is stable, and needs no atomics.
template <class Config>
void sort_pass(const SortPass& job) {
  constexpr int warps = SortPass::threads / warp_size;
  constexpr int rounds = SortPass::run / warp_size;
  const int lane = ptx::thread_index() % warp_size;
  const int warp = ptx::thread_index() / warp_size;
  const int run = ptx::block_index() * warps + warp;
  const int runs = ceil_div(job.count, SortPass::run);
  if (run >= runs) return;

  const bool is_moving = job.sorted_keys != nullptr;
  const auto place_of = [&](int round) { return run * SortPass::run + round * warp_size + lane; };
  int keys[rounds];
  int values[rounds];
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const bool is_key = place_of(i) < job.count;
    keys[i] = is_key ? job.keys[place_of(i)] : 0;
    values[i] = is_key && is_moving && job.values != nullptr ? job.values[place_of(i)] : place_of(i);
  }

  int* counters = ptx::shared_memory<int[warps][SortPass::digits]>()[warp];
  for (int digit = lane; digit < SortPass::digits; digit += warp_size) {
    counters[digit] = is_moving ? job.tallies[digit * runs + run] : 0;
  }
  ptx::sync_warp();

#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const bool is_key = place_of(i) < job.count;
    const int digit = keys[i] >> job.shift & (SortPass::digits - 1);
    const u32 alike = ptx::lanes_with_same(is_key ? digit : SortPass::digits);
    const int ahead = ptx::count_bits(alike & ((1U << lane) - 1));
    const int place = counters[digit] + ahead;
    ptx::sync_warp();
    if (is_key && ahead == 0) counters[digit] = place + ptx::count_bits(alike);
    ptx::sync_warp();
    if (is_key && is_moving) {
      job.sorted_keys[place] = keys[i];
      job.sorted_values[place] = values[i];
    }
  }

  if (is_moving) return;
  for (int digit = lane; digit < SortPass::digits; digit += warp_size)
    job.tallies[digit * runs + run] = counters[digit];
}

}  // namespace kernels
