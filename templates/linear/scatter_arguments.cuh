// What the host passes to linear/scatter.cuh.
#pragma once

#include "base.cuh"

namespace kernels {

/// Piece i of `values` goes to piece `slots[i]` of the layout.
struct ScatterArguments {
  const void* values;
  const void* slots;
  void* layout;
  i64 pieces;
};

}  // namespace kernels
