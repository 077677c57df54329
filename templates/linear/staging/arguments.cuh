// What the host passes to the kernels that prepare x for a product.
#pragma once

#include "base.cuh"

namespace kernels {

struct StagingArguments {
  const u8* weights;
  const void* x;
  i64 m;
  i64 x_stride;
  bool constant_weights;  ///< As in LinearArguments.

  // The rest is the workspace.
  void* staged_x;        ///< [m, padded_k], in the order of the layout's columns.
  i64 staged_stride;     ///< Only of x that is spread or transposed.
  float* x_scales;       ///< [m]
  float* column_maxima;  ///< [k rounded up to 32]
  u32* outlier_mask;     ///< One bit for each column.
  int* outlier_count;
  int* outlier_columns;  ///< Largest first.
  float* addend;         ///< As in LinearArguments.
};

}  // namespace kernels
