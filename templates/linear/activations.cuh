// Each passes a NaN on, as PyTorch's does.
#pragma once

#include "ptx/numbers.cuh"

namespace kernels::activations {

inline float times_sigmoid(float value, float argument) {
  constexpr float log2_e = 1.44269504F;
  return ptx::fast_divide(value, 1.0F + ptx::fast_exp2(-log2_e * argument));
}

/// The chance that a standard normal number exceeds `x`, to within 2e-7 for any x ≥ 0. The polynomial is a minimax fit.
/// An error function takes over twice the instructions, which a tile repeats for each of its sums.
inline float normal_tail(float x) {
  constexpr float coefficients[] = {3.9377657e-5F, -1.8618008e-4F, -1.3693672e-4F, 7.0634205e-3F,
                                    -5.249618e-2F, -0.4592082F,    -1.1511052F,    -1.0F};
  float exponent = -2.8349098e-6F;
#pragma unroll
  for (const float coefficient : coefficients) exponent = exponent * x + coefficient;
  return ptx::fast_exp2(exponent);
}

inline float none(float x) { return x; }
inline float relu(float x) { return x < 0 ? 0 : x; }
inline float silu(float x) { return times_sigmoid(x, x); }

inline float gelu(float x) {
  const float tail = normal_tail(ptx::magnitude(x));
  return x * (x < 0 ? tail : 1.0F - tail);
}

/// (1 + tanh u) / 2 is the sigmoid of 2u.
inline float gelu_tanh(float x) { return times_sigmoid(x, 1.59576912F * x * (1.0F + 0.044715F * x * x)); }

}  // namespace kernels::activations
