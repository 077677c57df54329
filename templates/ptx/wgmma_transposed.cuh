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

/// Starts 16 columns of k, from `x`, a multiple of 1024 bytes. Each column is 128 swizzled bytes of 64 tokens, and the
/// next 64 tokens lie 8192 bytes further on.
template <class T, int Count>
void wgmma_transposed(float (&accum)[Count], u64 weights, const void* x) {
  constexpr u64 bytes_between_tokens = 8192;
  constexpr u64 implied = u64{1} << 16;
  const u64 descriptor = describe_x(x) - implied + (bytes_between_tokens >> 4 << 16);
  WgmmaForm<Transposed<T>, false, u64>::template start<0, false>(accum, weights, descriptor, 0);
}

}  // namespace kernels::ptx
