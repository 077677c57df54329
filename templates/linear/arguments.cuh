// What the host passes to a linear kernel.
#pragma once

#include "base.cuh"

namespace kernels {

/// Strides are in elements, from one row to the next.
struct LinearArguments {
  const u8* weights;
  const void* x;
  void* y;
  const void* bias;      ///< May be null.
  const void* residual;  ///< May be null, or y itself.
  i64 m;
  i64 x_stride;
  i64 y_stride;
  i64 residual_stride;

  // Where activations are quantised, x holds their codes.
  const float* x_scales;
  i64 x_scale_stride;   ///< One, or zero for the single scale of static activations.
  const float* addend;  ///< The outliers' products: [m, n rounded up to even], in the order of the layout's rows.

  bool constant_weights;  ///< No kernel that may still be running writes them, so they may be read before the wait.
};

}  // namespace kernels
