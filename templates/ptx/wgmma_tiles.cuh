// The forms of wgmma for attention, where TMA brings both operands, and one product's result is the next one's weights.
#pragma once

#include "ptx/wgmma_registers.cuh"
#include "ptx/wgmma_transposed.cuh"

namespace kernels::ptx {

// clang-format off
NMGEN_WGMMA_FORM(Transposed<fp16>, false, Words4, "", "k16.f32.f16.f16", NMGEN_NAME_DENSE_FRAGMENT, ", 1, 1, 1",
                 NMGEN_FLOAT_ACCUM, NMGEN_FRAGMENT)
NMGEN_WGMMA_FORM(Transposed<bf16>, false, Words4, "", "k16.f32.bf16.bf16", NMGEN_NAME_DENSE_FRAGMENT, ", 1, 1, 1",
                 NMGEN_FLOAT_ACCUM, NMGEN_FRAGMENT)
// clang-format on

/// Names 64 rows of weights that lie as x does for `describe_x`.
inline u64 describe_swizzled_weights(const void* tile) { return describe_x(tile); }

/// Starts 16 columns of k, with the weights in registers.
template <class T, int Count>
void wgmma_transposed(float (&accum)[Count], const Words4& weights, u64 x) {
  WgmmaForm<Transposed<T>, false, Words4>::template start<0, false>(accum, weights, x, 0);
}

}  // namespace kernels::ptx
