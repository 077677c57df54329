// Stands in for templates/ptx/wgmma_registers.cuh.
#pragma once

#include "ptx/wgmma.cuh"

namespace kernels::ptx {

template <class T>
constexpr bool has_wgmma_form<T, Words4> = true;

}  // namespace kernels::ptx
