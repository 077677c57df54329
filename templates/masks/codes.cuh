// From features to the codes of quantised attention, and their scales.
#pragma once

#include "masks/piece.cuh"
#include "ptx/pairs.cuh"

namespace kernels::masks {

struct alignas(16) PieceFloats {
  float at[8];

  /// Of those that a head has for each feature.
  static PieceFloats of(const float* all, int piece) { return reinterpret_cast<const PieceFloats*>(all)[piece]; }
};

/// These order as sizes do, with NaN above all.
inline u32 size_bits(float value) { return ptx::as_bits(value) & 0x7fffffff; }

/// It is never zero, and carries on a NaN or an infinity.
inline float scale_for(u32 top, float largest_code) {
  return ptx::as_float(larger(top, ptx::as_bits(0x1p-40F))) * (1 / largest_code);
}

/// Adding 1.5 · 2^23 leaves the rounded code in the low byte, sooner than a conversion would.
inline Vector<u32, 2> integer_codes(const PieceFloats& values, float factor) {
  const auto pair = [&](int j) {
    return ptx::permute_bytes(ptx::as_bits(values.at[j] * factor + 0x1.8p23F),
                              ptx::as_bits(values.at[j + 1] * factor + 0x1.8p23F), 0x40);
  };
  return {ptx::permute_bytes(pair(0), pair(2), 0x5410), ptx::permute_bytes(pair(4), pair(6), 0x5410)};
}

}  // namespace kernels::masks
