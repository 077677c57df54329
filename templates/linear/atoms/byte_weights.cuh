// AtomWeights for 8-bit operands, whose instructions other kernels need not compile.
#pragma once

#include "ptx/wgmma_8bit.cuh"

// The instructions must be declared first.
#include "linear/atoms/atom_weights.cuh"
