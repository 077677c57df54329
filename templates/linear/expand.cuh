// Writes the dense [n, k] weight to y. A block owns a run of columns of one row, and a thread every few of them.
#pragma once

#include "linear/arguments.cuh"
#include "linear/scaling.cuh"
#include "numbers/floats.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void expand(const LinearArguments& arguments) {
  static_assert(ScalarWeights<typename Config::Weights>);
  using T = typename Config::Value;
  constexpr int runs = ceil_div(Config::k, Config::run_columns);
  const int row = ptx::block_index() / runs;
  const int first = ptx::block_index() % runs * Config::run_columns;
  const int end = smaller(first + Config::run_columns, Config::k);
  T* to = static_cast<T*>(arguments.y) + row * arguments.y_stride;
  const float scale = Config::Weights::Scaling::row_scale(arguments.weights, row);

  for (int column = first + ptx::thread_index(); column < end; column += Config::threads) {
    const float weight =
        Config::Weights::Scaling::weight_of(Config::Weights::weight(arguments.weights, row, column), scale);
    to[source_column<Config>(arguments.weights, column)] = round_to<T>(weight);
  }
}

}  // namespace kernels
