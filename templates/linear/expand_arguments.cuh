// What the host passes to linear/expand.cuh, and with no rows to linear/bitmaps/unsqueeze.cuh.
#pragma once

#include "base.cuh"

namespace kernels {

/// Row i of `dense` is the layout's row `first_row + i · row_step`.
struct ExpandArguments {
  const u8* weights;
  void* dense;
  int first_row;
  int row_step;
};

}  // namespace kernels
