// Hopper's asynchronous tensor-core products. A warpgroup, four warps from a multiple of four, adds to a tile of 64
// rows by some tokens, with x in shared memory. Each warp keeps the accumulators of its 16 rows as `mma` would: four in
// a lane for every eight tokens.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/wgmma_forms.cuh"

namespace kernels::ptx {

constexpr int warpgroup_size = 4 * warp_size;

/// Names x as TMA leaves it: 128 bytes a token, swizzled, from a multiple of 1024 bytes. Adding 1 to the
/// result moves it 16 bytes along k.
inline u64 describe_x(const void* tile) {
  constexpr u64 bytes_between_eights = 1024;
  constexpr u64 swizzle_128 = 1;
  return (shared_address(tile) & 0x3ffff) >> 4 | u64{1} << 16 | bytes_between_eights >> 4 << 32 | swizzle_128 << 62;
}

/// Names 64 rows of 32 bytes, in matrices of 8 rows by 16 bytes. Eight rows are two such matrices side by side, and the
/// next eight lie `bytes_between_eights` further on. Adding 1 to the result moves it 16 bytes.
inline u64 describe_weights(const void* first, u64 bytes_between_eights) {
  constexpr u64 matrix_bytes = 128;
  return (shared_address(first) & 0x3ffff) >> 4 | matrix_bytes >> 4 << 16 | bytes_between_eights >> 4 << 32;
}

/// Comes between a thread's writes to registers and the products that read them.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Makes one group of the products since the last call.
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but this warp's latest `Pending` groups.
template <int Pending>
void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of the accumulators across the neighbouring wait or fence.
template <int Count>
void pin(float (&accum)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(accum[i])::"memory");
}

template <int Count>
void pin(int (&accum)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(accum[i])::"memory");
}

/// Keeps the making of a fragment above `begin_products`. No product in flight may read that variable: the assembler
/// lets a loop overwrite its registers without a word, but the emulator faults here.
inline void pin(Words4& weights) {
  asm volatile("" : "+r"(weights.at[0]), "+r"(weights.at[1]), "+r"(weights.at[2]), "+r"(weights.at[3])::"memory");
}

/// A warpgroup hands registers back to its block, or waits to take them.
template <int Registers>
void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

NMGEN_WGMMA_FROM_SHARED(fp16, "k16", "k32", ".f32.f16.f16", ", 1, 1, 0, 0", NMGEN_FLOAT_ACCUM)
NMGEN_WGMMA_FROM_SHARED(bf16, "k16", "k32", ".f32.bf16.bf16", ", 1, 1, 0, 0", NMGEN_FLOAT_ACCUM)

/// Starts 32 bytes of k, for 2 · Count tokens: a multiple of 16. A `Fresh` product replaces the accumulators. A kernel
/// with 8-bit T includes wgmma_8bit.cuh.
template <class T, bool Fresh = false, int Count>
void wgmma(AccumulatorOf<T> (&accum)[Count], u64 weights, u64 x) {
  WgmmaForm<T, false, u64>::template start<0, Fresh>(accum, weights, x, 0);
}

/// Starts 64 bytes of k, with weights at 2:4 and `metadata` as for `mma_sparse`.
template <class T, int Selector, bool Fresh = false, int Count>
void wgmma_sparse(AccumulatorOf<T> (&accum)[Count], u64 weights, u64 x, u32 metadata) {
  WgmmaForm<T, true, u64>::template start<Selector, Fresh>(accum, weights, x, metadata);
}

/// The same two, with each warp's 16 rows in registers, as for `mma`. They and the metadata are written before
/// `begin_products`, and stay as they are until the wait. A kernel that uses these includes wgmma_registers.cuh.
template <class T, bool Fresh = false, int Count>
void wgmma(AccumulatorOf<T> (&accum)[Count], const Words4& weights, u64 x) {
  WgmmaForm<T, false, Words4>::template start<0, Fresh>(accum, weights, x, 0);
}

template <class T, int Selector, bool Fresh = false, int Count>
void wgmma_sparse(AccumulatorOf<T> (&accum)[Count], const Words4& weights, u64 x, u32 metadata) {
  WgmmaForm<T, true, Words4>::template start<Selector, Fresh>(accum, weights, x, metadata);
}

}  // namespace kernels::ptx
