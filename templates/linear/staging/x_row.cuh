// What the staging kernels share: reading x as the caller gave it, at any alignment, and reducing over a block.
#pragma once

#include "numbers/floats.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// As integers, magnitudes keep their order, and infinity and NaN lie above all others.
inline u32 magnitude_bits(float value) { return ptx::as_bits(value) & 0x7fffffff; }
constexpr u32 infinity_bits = 0x7f800000;

constexpr int piece_columns = 8;

template <class T>
using XPiece = Packed<T, piece_columns>;

template <class T>
bool holds_aligned_pieces(const T* row) {
  return reinterpret_cast<u64>(row) % sizeof(XPiece<T>) == 0;
}

/// Columns `first` and on, with zeros from column K on. It is one load if the row `is_aligned`.
template <int K, class T>
XPiece<T> load_piece(const T* row, int first, bool is_aligned) {
  if (is_aligned && first + piece_columns <= K) return *reinterpret_cast<const XPiece<T>*>(row + first);
  XPiece<T> piece = {};
  if (is_aligned && K % piece_columns == 0) return piece;
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    if (first + i < K) piece.words.at[i / 2] |= bits_of(row[first + i]) << 16 * (i % 2);
  }
  return piece;
}

/// `count` values, or a piece's worth if that is fewer, and then zeros.
template <class T>
Vector<T, piece_columns> load_some(const T* from, int count) {
  using Values = Vector<T, piece_columns>;
  if (count >= piece_columns && reinterpret_cast<u64>(from) % sizeof(Values) == 0) {
    return *reinterpret_cast<const Values*>(from);
  }
  Values values = {};
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    if (i < count) values.at[i] = from[i];
  }
  return values;
}

/// Combines one value from each thread of a block, and gives every thread the result. `scratch` is shared memory with a
/// word for each warp, and is in use until the block's next barrier.
template <int Threads, class OverWarp>
u32 over_block(u32 value, u32* scratch, OverWarp over_warp) {
  const int lane = ptx::thread_index() % warp_size;
  value = over_warp(value);
  if constexpr (Threads == warp_size) return value;
  if (lane == 0) scratch[ptx::thread_index() / warp_size] = value;
  ptx::sync_block();
  return over_warp(lane < Threads / warp_size ? scratch[lane] : 0);
}

template <int Threads>
u32 block_maximum(u32 value, u32* scratch) {
  return over_block<Threads>(value, scratch, [](u32 own) { return ptx::warp_maximum(own); });
}

/// Of integers or floats. Every thread gets the same bits.
template <int Threads, class T>
T block_sum(T value, u32* scratch) {
  const u32 total = over_block<Threads>(__builtin_bit_cast(u32, value), scratch, [](u32 sum) {
#pragma unroll
    for (int bit = 1; bit < warp_size; bit *= 2) {
      const u32 other = ptx::shuffle(sum, ptx::thread_index() ^ bit);
      sum = is_same<T, float> ? ptx::as_bits(ptx::as_float(sum) + ptx::as_float(other)) : sum + other;
    }
    return sum;
  });
  return __builtin_bit_cast(T, total);
}

}  // namespace kernels
