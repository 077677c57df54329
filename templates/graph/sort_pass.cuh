// A pass of a radix sort. A warp owns a run of keys and a counter for each digit. It takes 32 keys at a time, and those
// with the same digit line up in the order of their lanes. So the sort is stable, and needs no atomics.
#pragma once

#include "graph/sort_arguments.cuh"
#include "ptx/numbers.cuh"
#include "ptx/thread.cuh"

namespace kernels {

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
