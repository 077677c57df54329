// Stands in for templates/ptx/wgmma_tiles.cuh.
#pragma once

#include "ptx/wgmma_registers.cuh"
#include "ptx/wgmma_transposed.cuh"

namespace kernels::ptx {

inline u64 describe_swizzled_weights(const void* tile) {
  return describe_weights(tile, 1024) | nmgen::emulator::swizzled_weights;
}

template <class T, int Count>
void wgmma_transposed(float (&accum)[Count], const Words4& weights, u64 x, Site site = {}) {
  static_assert(sizeof(T) == 2 && Count % 8 == 0 && Count <= 128);
  host::wgmma(accum, 2 * Count, {{}, 0, 0, false, factor_of<T>}, &weights, 0, {static_cast<u32>(x), true, x >> 32},
              site);
}

}  // namespace kernels::ptx
