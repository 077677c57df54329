// Conversions, and the arithmetic that C++ has no operator for.
#pragma once

#include "base.cuh"

namespace kernels::ptx {

inline float as_float(u32 bits) { return __uint_as_float(bits); }
inline u32 as_bits(float value) { return __float_as_uint(value); }

inline float to_float(fp32 value) { return value; }
inline float to_float(bf16 value) { return as_float(u32{value.bits} << 16); }
inline float to_float(fp16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

/// Two 16-bit numbers, each rounded to nearest.
template <class T>
u32 round_to_pair(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, fp16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// The place of the highest set bit.
inline u32 highest_bit(u32 bits) {
  u32 place;
  asm("bfind.u32 %0, %1;" : "=r"(place) : "r"(bits));
  return place;
}

inline int count_bits(u64 bits) { return __popcll(bits); }

/// Results too small to be normal are zero.
inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

inline float larger(float a, float b) { return fmaxf(a, b); }
inline float fast_exp(float value) { return __expf(value); }
inline float fast_divide(float dividend, float divisor) { return __fdividef(dividend, divisor); }
inline float error_function(float value) { return erff(value); }

}  // namespace kernels::ptx
