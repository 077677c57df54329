// Stands in for templates/ptx/wgmma_8bit.cuh.
#pragma once

#include "ptx/wgmma.cuh"

namespace kernels::ptx {

template <>
inline constexpr bool has_wgmma_form<int8, u64> = true;
template <>
inline constexpr bool has_wgmma_form<fp8, u64> = true;

}  // namespace kernels::ptx
