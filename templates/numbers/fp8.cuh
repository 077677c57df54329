// E4M3.
#pragma once

#include "numbers/floats.cuh"

namespace kernels {

template <>
struct Number<fp8> {
  static constexpr float largest = 448;

  static float in_word(u32 word, int index) { return ptx::to_float(fp8{static_cast<u8>(word >> 8 * index)}); }
};

template <>
inline fp8 round_to<fp8>(float value) {
  return {static_cast<u8>(ptx::round_to_fp8_pair(value, 0))};
}

template <>
inline void store_pair<fp8>(fp8* to, float low, float high) {
  *reinterpret_cast<u16*>(to) = static_cast<u16>(ptx::round_to_fp8_pair(low, high));
}

/// What a value is multiplied by to make its code. It is kept finite, so that a zero stays one whatever the scale.
inline float inverse_of_scale(float scale) { return smaller(ptx::exact_divide(1, scale), ptx::as_float(0x7f7fffff)); }

/// With no scale for each token to carry an infinity on, it must become the NaN code, and not saturate.
inline float nan_unless_finite(float value) { return value + value * 0; }

}  // namespace kernels
