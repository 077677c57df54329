// Stands in for templates/ptx/wgmma.cuh.
#pragma once

#include "ptx/memory.cuh"

namespace kernels::ptx {

constexpr int warpgroup_size = 4 * warp_size;

/// Only the address: the rest of the real descriptor never varies.
inline u64 describe_x(const void* tile) { return shared_address(tile) >> 4; }

inline u64 describe_weights(const void* first, u64 bytes_between_eights) {
  return shared_address(first) >> 4 | bytes_between_eights << 32;
}

inline void begin_products(Site site = {}) { host::begin_products(site); }
inline void commit_products(Site site = {}) { host::commit_products(site); }

template <int Pending>
void wait_for_products(Site site = {}) {
  host::wait_for_products(Pending, site);
}

template <int Count>
void pin(float (&)[Count]) {}

template <int Count>
void pin(int (&)[Count]) {}

inline void pin(Words4& weights, Site site = {}) { host::pin_fragment(&weights, site); }

template <int Registers>
void lower_registers(Site site = {}) {
  host::lower_registers(Registers, site);
}

template <int Registers>
void raise_registers(Site site = {}) {
  host::raise_registers(Registers, site);
}

/// Each header turns its own forms on, so that a kernel needs the same ones here as on a GPU.
template <class T, class Weights>
constexpr bool has_wgmma_form = sizeof(T) == 2 && is_same<Weights, u64>;

template <class T, bool Sparse, int Selector, bool Fresh, int Count, class Weights>
void start_wgmma(AccumulatorOf<T> (&accum)[Count], const Weights& weights, u64 x, u32 metadata, Site site) {
  static_assert(has_wgmma_form<T, Weights>, "include ptx/wgmma_8bit.cuh or ptx/wgmma_registers.cuh");
  static_assert(Count % 8 == 0 && Count <= 128 && Selector < sizeof(T));
  const nmgen::emulator::WeightFragment a{{}, metadata, Selector, Sparse, factor_of<T>, Fresh};
  if constexpr (is_same<Weights, u64>) {
    host::wgmma(accum, 2 * Count, a, nullptr, weights, {x}, site);
  } else {
    host::wgmma(accum, 2 * Count, a, &weights, 0, {x}, site);
  }
}

template <class T, bool Fresh = false, int Count>
void wgmma(AccumulatorOf<T> (&accum)[Count], u64 weights, u64 x, Site site = {}) {
  start_wgmma<T, false, 0, Fresh>(accum, weights, x, 0, site);
}

template <class T, int Selector, bool Fresh = false, int Count>
void wgmma_sparse(AccumulatorOf<T> (&accum)[Count], u64 weights, u64 x, u32 metadata, Site site = {}) {
  start_wgmma<T, true, Selector, Fresh>(accum, weights, x, metadata, site);
}

template <class T, bool Fresh = false, int Count>
void wgmma(AccumulatorOf<T> (&accum)[Count], const Words4& weights, u64 x, Site site = {}) {
  start_wgmma<T, false, 0, Fresh>(accum, weights, x, 0, site);
}

template <class T, int Selector, bool Fresh = false, int Count>
void wgmma_sparse(AccumulatorOf<T> (&accum)[Count], const Words4& weights, u64 x, u32 metadata, Site site = {}) {
  start_wgmma<T, true, Selector, Fresh>(accum, weights, x, metadata, site);
}

}  // namespace kernels::ptx
