// Stands in for templates/ptx/wgmma_outer.cuh.
#pragma once

#include "ptx/wgmma_transposed.cuh"

namespace kernels::ptx {

/// To the host, `a` is weights whose next eight rows lie one piece further on.
template <class T, int Count>
void wgmma_outer(float (&accum)[Count], u64 a, u64 b, Site site = {}) {
  static_assert(sizeof(T) == 2 && Count % 8 == 0 && Count <= 128);
  const u64 weights = static_cast<u32>(a) | u64{sizeof(Words4)} << 32;
  host::wgmma(accum, 2 * Count, {{}, 0, 0, false, factor_of<T>}, nullptr, weights, {static_cast<u32>(b), true, b >> 32},
              site);
}

}  // namespace kernels::ptx
