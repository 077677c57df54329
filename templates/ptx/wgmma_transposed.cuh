// The form of wgmma whose x lies column by column, which only 16-bit operands have.
#pragma once

#include "ptx/wgmma.cuh"

namespace kernels::ptx {

template <class T>
struct Transposed : T {};

// clang-format off
NMGEN_WGMMA_FORM(Transposed<fp16>, false, u64, "", "k16.f32.f16.f16", NMGEN_NAME_DENSE, ", 1, 1, 0, 1",
                 NMGEN_FLOAT_ACCUM, "l"(weights))
NMGEN_WGMMA_FORM(Transposed<bf16>, false, u64, "", "k16.f32.bf16.bf16", NMGEN_NAME_DENSE, ", 1, 1, 0, 1",
                 NMGEN_FLOAT_ACCUM, "l"(weights))
// clang-format on

/// Names x, from a multiple of 1024 bytes. Each column is 128 swizzled bytes of 64 tokens, and the next 64 tokens lie
/// `bytes_between_tokens` further on. Adding 128 to the result moves it 16 columns along k.
inline u64 describe_transposed_x(const void* tile, u64 bytes_between_tokens) {
  constexpr u64 implied = u64{1} << 16;
  return describe_x(tile) - implied + (bytes_between_tokens >> 4 << 16);
}

/// Starts 16 columns of k, from an `x` that has 8192 bytes between tokens.
template <class T, int Count>
void wgmma_transposed(float (&accum)[Count], u64 weights, const void* x) {
  WgmmaForm<Transposed<T>, false, u64>::template start<0, false>(accum, weights, describe_transposed_x(x, 8192), 0);
}

}  // namespace kernels::ptx
