// The forms of wgmma with weights in registers, for kernels that decode them.
#pragma once

#include "ptx/wgmma.cuh"

namespace kernels::ptx {

// clang-format off
#define NMGEN_NAME_FRAGMENT(x, a, b, c, d) "}, {%" #a ", %" #b ", %" #c ", %" #d "}, %" #x
#define NMGEN_NAME_DENSE_FRAGMENT(_, x, metadata, selector, keeps, ...) NMGEN_NAME_FRAGMENT(x, __VA_ARGS__) ", %" #keeps
#define NMGEN_NAME_SPARSE_FRAGMENT(_, x, metadata, selector, keeps, ...) \
  NMGEN_NAME_FRAGMENT(x, __VA_ARGS__) ", %" #metadata ", %" #selector ", %" #keeps
#define NMGEN_FRAGMENT "r"(weights.at[0]), "r"(weights.at[1]), "r"(weights.at[2]), "r"(weights.at[3])
#define NMGEN_WGMMA_FROM_REGISTERS(T, depth, sparse_depth, types, options, bind_accum)                                 \
  NMGEN_WGMMA_FORM(T, false, Words4, "", depth types, NMGEN_NAME_DENSE_FRAGMENT, options, bind_accum, NMGEN_FRAGMENT)  \
  NMGEN_WGMMA_FORM(T, true, Words4, ".sp", sparse_depth types, NMGEN_NAME_SPARSE_FRAGMENT, options, bind_accum,        \
                   NMGEN_FRAGMENT)
// clang-format on

NMGEN_WGMMA_FROM_REGISTERS(fp16, "k16", "k32", ".f32.f16.f16", ", 1, 1, 0", NMGEN_FLOAT_ACCUM)
NMGEN_WGMMA_FROM_REGISTERS(bf16, "k16", "k32", ".f32.bf16.bf16", ", 1, 1, 0", NMGEN_FLOAT_ACCUM)
NMGEN_WGMMA_FROM_REGISTERS(int8, "k32", "k64", ".s32.s8.s8", "", NMGEN_INT_ACCUM)
NMGEN_WGMMA_FROM_REGISTERS(fp8, "k32", "k64", ".f32.e4m3.e4m3", ", 1, 1", NMGEN_FLOAT_ACCUM)

}  // namespace kernels::ptx
