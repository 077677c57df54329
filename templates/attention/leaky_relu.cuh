// The derivative of GATv2's leaky ReLU.
#pragma once

namespace kernels {

/// Takes a gradient back to the input.
struct LeakyGradient {
  float above_zero;
  float otherwise;

  LeakyGradient(float gradient, float negative_slope) : above_zero(gradient), otherwise(gradient * negative_slope) {}

  float at(bool is_positive) const { return is_positive ? above_zero : otherwise; }
};

}  // namespace kernels
