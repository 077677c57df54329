// Stands in for templates/ptx/numbers.cuh.
#pragma once

#include "prelude.cuh"

namespace kernels::ptx {

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

inline float to_float(fp32 value) { return value; }
inline float to_float(bf16 value) { return as_float(u32{value.bits} << 16); }
inline float to_float(fp16 value) { return host::fp16_to_float(value.bits); }
inline float to_float(int8 value) { return value; }

/// The template makes ±480 of a NaN. Keeping it shows a read of poison.
inline float to_float(fp8 value) { return host::fp8_to_float(value.bits); }

template <class T>
u32 round_to_pair(float low, float high) {
  constexpr auto round = is_same<T, fp16> ? host::round_to_fp16 : host::round_to_bf16;
  return round(low) | u32{round(high)} << 16;
}

inline u32 round_to_finite_bf16_pair(float low, float high) {
  const auto held = [](float value) {
    return __builtin_fabsf(value) > 0x1.fep127F ? __builtin_copysignf(0x1.fep127F, value) : value;
  };
  return round_to_pair<bf16>(held(low), held(high));
}

inline u32 round_to_fp8_pair(float low, float high, Site site = {}) { return host::round_to_fp8_pair(low, high, site); }
inline int round_to_int(float value) { return host::round_to_int(value); }

inline u32 highest_bit(u32 bits) { return bits == 0 ? 0xffffffff : 31 - __builtin_clz(bits); }
inline int count_bits(u64 bits) { return __builtin_popcountll(bits); }

inline float fast_exp2(float value) { return value < -126 ? 0 : __builtin_exp2f(value); }
inline float magnitude(float value) { return __builtin_fabsf(value); }
inline float larger(float a, float b) { return __builtin_fmaxf(a, b); }
inline float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }
inline float exact_divide(float dividend, float divisor) { return dividend / divisor; }

/// The GPU multiplies by a reciprocal, which is zero for the largest divisors.
inline float fast_divide(float dividend, float divisor) {
  return __builtin_fabsf(divisor) > 0x1p126F ? dividend * __builtin_copysignf(0, divisor) : dividend / divisor;
}

}  // namespace kernels::ptx
