// Which edges are dropped. It is a hash, so the backward pass finds the same ones with nothing stored.
#pragma once

#include "base.cuh"

namespace kernels {

struct Dropout {
  const u64* seed;
  u32 threshold;
  float kept_factor;

  static constexpr Dropout with_chance(float chance, const u64* seed) {
    if (chance >= 1) return {seed, 0, 0};
    return {seed, static_cast<u32>(chance * 0x1p32), 1 / (1 - chance)};
  }

  /// What multiplies a probability. `index` counts the heads of each edge, in the caller's order. This is SplitMix64.
  constexpr float factor(u64 seed_value, u64 index) const {
    u64 bits = (seed_value ^ seed_value >> 32) * 0xd6e8feb86659fd93 + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits >> 32 >= threshold ? kept_factor : 0;
  }
};

}  // namespace kernels
