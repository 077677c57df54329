// Copies x, or its codes, to aligned rows in the order of the layout's columns, and pads them with zeros. A block owns
// a run of columns of one token, and a thread every few of them.
#pragma once

#include "linear/column_order.cuh"
#include "linear/staging/arguments.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void stage_x(const StagingArguments& arguments) {
  using T = typename Config::Value;
  constexpr int runs = ceil_div(Config::k, Config::run_columns);
  constexpr int count = Config::run_columns / Config::threads;
  const i64 token = ptx::block_index() / runs;
  const int first = ptx::block_index() % runs * Config::run_columns + ptx::thread_index();
  const T* from = static_cast<const T*>(arguments.x) + token * arguments.x_stride;
  T* to = static_cast<T*>(arguments.staged_x) + token * Config::padded_k;

  if (!arguments.constant_weights) ptx::wait_for_previous_kernel();
  int sources[count] = {};
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const int column = first + i * Config::threads;
    if (column < Config::k) sources[i] = source_column<Config>(arguments.weights, column);
  }
  ptx::wait_for_previous_kernel();
  // All loads come first: a store might alias the next load, which would then wait for it.
  T values[count] = {};
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if (first + i * Config::threads < Config::k) values[i] = from[sources[i]];
  }
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if (first + i * Config::threads < Config::padded_k) to[first + i * Config::threads] = values[i];
  }
}

}  // namespace kernels
