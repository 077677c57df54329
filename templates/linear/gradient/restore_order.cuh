// Takes dx from the layout's order of columns to that of x, in place. A block owns a token. Its values are scattered in
// shared memory, since in device memory each would cost a whole sector.
#pragma once

#include "linear/gradient/arguments.cuh"
#include "linear/scaling.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void restore_order(const GradientArguments& call) {
  using T = typename Config::Value;
  constexpr int count = 8;
  T* row = static_cast<T*>(call.dx) + i64{ptx::block_index()} * Config::k;
  auto& ordered = ptx::shared_memory<T[Config::k]>();

  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int first = ptx::thread_index(); first < Config::k; first += count * Config::threads) {
    // All loads come first, so that they are in flight together.
    int places[count];
    T values[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int column = smaller(first + i * Config::threads, Config::k - 1);
      places[i] = source_column<Config>(call.weights, column);
      values[i] = row[column];
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (first + i * Config::threads < Config::k) ordered[places[i]] = values[i];
    }
  }
  ptx::sync_block();
#pragma unroll 8
  for (int column = ptx::thread_index(); column < Config::k; column += Config::threads) row[column] = ordered[column];
}

}  // namespace kernels
