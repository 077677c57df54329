// The forms of wgmma with 8-bit weights in shared memory. Sums of int8 are exact; those of fp8 keep 13 fraction bits.
#pragma once

#include "ptx/wgmma.cuh"

namespace kernels::ptx {

NMGEN_WGMMA_FROM_SHARED(int8, "k32", "k64", ".s32.s8.s8", "", NMGEN_INT_ACCUM)
NMGEN_WGMMA_FROM_SHARED(fp8, "k32", "k64", ".f32.e4m3.e4m3", ", 1, 1", NMGEN_FLOAT_ACCUM)

}  // namespace kernels::ptx
