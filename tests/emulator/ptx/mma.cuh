// Stands in for templates/ptx/mma.cuh.
#pragma once

#include "prelude.cuh"

namespace kernels::ptx {

template <class T>
void mma(AccumulatorOf<T>* accum, const Words4& a, u32 b_low, u32 b_high, Site site = {}) {
  host::mma(accum, {a, 0, 0, false, factor_of<T>}, {b_low, b_high}, site);
}

template <class T, int Selector>
void mma_sparse(AccumulatorOf<T>* accum, const Words4& a, const Words4& b, u32 metadata, Site site = {}) {
  static_assert(Selector < sizeof(T));
  host::mma(accum, {a, metadata, Selector, true, factor_of<T>}, Words4{b}, site);
}

}  // namespace kernels::ptx
