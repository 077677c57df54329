// Reads the router's ids.
#pragma once

#include "experts/arguments.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// Among this layer's. It is `Config::experts` for any id that is not.
template <class Config>
int expert_of(const Routes& routes, int pair) {
  const i64 id = routes.are_64_bit ? ptx::read_from_l2(static_cast<const i64*>(routes.ids) + pair)
                                   : ptx::read_from_l2(static_cast<const int*>(routes.ids) + pair);
  return static_cast<int>(smaller<u64>(static_cast<u64>(id) - routes.first_expert, Config::experts));
}

}  // namespace kernels
