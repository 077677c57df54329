// Combines one value from each thread of a block, and gives every thread the result. `scratch` is shared memory with a
// word for each warp, and is in use until the block's next barrier.
#pragma once

#include "ptx/thread.cuh"

namespace kernels {

template <int Threads, class OverWarp>
u32 over_block(u32 value, u32* scratch, OverWarp over_warp) {
  const int lane = ptx::thread_index() % warp_size;
  value = over_warp(value);
  if constexpr (Threads == warp_size) return value;
  if (lane == 0) scratch[ptx::thread_index() / warp_size] = value;
  ptx::sync_block();
  return over_warp(lane < Threads / warp_size ? scratch[lane] : 0);
}

template <int Threads>
u32 block_maximum(u32 value, u32* scratch) {
  return over_block<Threads>(value, scratch, [](u32 own) { return ptx::warp_maximum(own); });
}

template <int Threads>
u32 block_sum(u32 value, u32* scratch) {
  return over_block<Threads>(value, scratch, [](u32 sum) {
#pragma unroll
    for (int bit = 1; bit < warp_size; bit *= 2) sum += ptx::shuffle(sum, ptx::thread_index() ^ bit);
    return sum;
  });
}

}  // namespace kernels
