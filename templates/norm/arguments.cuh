// What the host passes to norm/norm.cuh.
#pragma once

#include "base.cuh"

namespace kernels {

/// As in nmgen::NormCall.
struct NormArguments {
  const void* x;
  const void* residual;
  const void* weight;
  const void* bias;
  void* sum;
  void* y;
  void* codes;
  float* scales;
  float epsilon;
  bool feeds_layer;
  const float* y_scale;
};

}  // namespace kernels
