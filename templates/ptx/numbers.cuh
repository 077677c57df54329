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

inline float to_float(int8 value) { return value; }

/// Moves the fields into a float's and corrects the exponent's bias, since sm_80 has no instruction. NaN becomes ±480.
inline float to_float(fp8 value) {
  return as_float(static_cast<u32>(static_cast<int8>(value.bits)) << 20 & 0x87f00000) * 0x1p120F;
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

/// The same, but held within the largest finite numbers. A NaN stays one.
inline u32 round_to_finite_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Two fp8 numbers in the low 16 bits, each rounded to nearest and held within ±448. From sm_89 on.
inline u32 round_to_fp8_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

/// To nearest, with ties to even. It saturates, and NaN gives zero.
inline int round_to_int(float value) { return __float2int_rn(value); }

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

inline float magnitude(float value) { return fabsf(value); }
inline float larger(float a, float b) { return fmaxf(a, b); }
inline float fast_divide(float dividend, float divisor) { return __fdividef(dividend, divisor); }
inline float inverse_root(float value) { return rsqrtf(value); }
inline float exact_divide(float dividend, float divisor) { return __fdiv_rn(dividend, divisor); }

}  // namespace kernels::ptx
