// Stands in for templates/ptx/wgmma_transposed.cuh.
#pragma once

#include "ptx/wgmma.cuh"

namespace kernels::ptx {

inline u64 describe_transposed_x(const void* tile, u64 bytes_between_tokens) {
  return describe_x(tile) | bytes_between_tokens << 32;
}

template <class T, int Count>
void wgmma_transposed(float (&accum)[Count], u64 weights, const void* x, Site site = {}) {
  static_assert(sizeof(T) == 2 && Count % 8 == 0 && Count <= 128);
  host::wgmma(accum, 2 * Count, {{}, 0, 0, false, factor_of<T>}, nullptr, weights, {describe_x(x), true}, site);
}

}  // namespace kernels::ptx
