// The form of wgmma whose operands both lie with k down their rows, which only 16-bit ones have.
#pragma once

#include "ptx/wgmma_transposed.cuh"

namespace kernels::ptx {

template <class T>
struct BothTransposed : T {};

// clang-format off
NMGEN_WGMMA_FORM(BothTransposed<fp16>, false, u64, "", "k16.f32.f16.f16", NMGEN_NAME_DENSE, ", 1, 1, 1, 1",
                 NMGEN_FLOAT_ACCUM, "l"(weights))
NMGEN_WGMMA_FORM(BothTransposed<bf16>, false, u64, "", "k16.f32.bf16.bf16", NMGEN_NAME_DENSE, ", 1, 1, 1, 1",
                 NMGEN_FLOAT_ACCUM, "l"(weights))
// clang-format on

/// Starts aᵀ b, the sum of the outer products of 16 rows: those of `a` have 64 values, and those of `b` 2 · Count.
/// Both come from `describe_transposed_x`.
template <class T, int Count>
void wgmma_outer(float (&accum)[Count], u64 a, u64 b) {
  WgmmaForm<BothTransposed<T>, false, u64>::template start<0, false>(accum, a, b, 0);
}

}  // namespace kernels::ptx
