// Single numbers of each format, as bits. A codec's `from_float` rounds to nearest, with ties to even.
#pragma once

#include <algorithm>
#include <cmath>

#include "nmgen/types.hpp"
#include "support/bytes.hpp"

namespace nmgen {

/// True of `-0.0` too.
template <class Bits>
constexpr bool is_zero(Bits bits) {
  return static_cast<Bits>(bits << 1) == 0;
}

template <class Bits>
constexpr Bits without_negative_zero(Bits bits) {
  return is_zero(bits) ? Bits{0} : bits;
}

struct Fp32 {
  using Bits = uint32_t;
  static constexpr int width = 32;
  static constexpr float largest = 0x1.fffffep127F;
  static float to_float(Bits bits) { return std::bit_cast<float>(bits); }
  static Bits from_float(float value) { return std::bit_cast<Bits>(value); }
};

struct Bf16 {
  using Bits = uint16_t;
  static constexpr int width = 16;
  static constexpr float largest = 0x1.fep127F;
  static float to_float(Bits bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

  static Bits from_float(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return static_cast<Bits>((is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

struct Fp16 {
  using Bits = uint16_t;
  static constexpr int width = 16;
  static constexpr float largest = 65504;

  static float to_float(Bits bits) {
    const uint32_t magnitude = bits & 0x7fffU;
    uint32_t result = (magnitude << 13) + exponent_shift;
    if (magnitude >= 0x7c00) result += exponent_shift;  // Infinity or NaN.
    if (magnitude < 0x400) result = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(result | (bits & 0x8000U) << 16);
  }

  static Bits from_float(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    uint32_t result = (magnitude - exponent_shift + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Floats just above 0.5 lie 2^-24 apart, as subnormals do, so the addition rounds and leaves the count in the low
    // bits.
    if (magnitude < 0x38800000) result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
    if (magnitude >= 0x47800000) result = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return static_cast<Bits>(result | (bits >> 16 & 0x8000));
  }

 private:
  static constexpr uint32_t exponent_shift = (127 - 15) << 23;
};

/// E4M3, which has no infinity and one NaN of each sign.
struct Fp8 {
  using Bits = uint8_t;
  static constexpr int width = 8;
  static constexpr float largest = 448;

  static float to_float(Bits bits) {
    const uint32_t magnitude = bits & 0x7fU;
    uint32_t result = magnitude == 0x7f ? 0x7fc00000 : (magnitude << 20) + exponent_shift;
    if (magnitude < 8) result = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
    return std::bit_cast<float>(result | (bits & 0x80U) << 24);
  }

  /// Saturates.
  static Bits from_float(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7f;
    uint32_t result = (magnitude - exponent_shift + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    // As for fp16: floats just above 2^14 lie as far apart as the subnormals.
    if (magnitude < 0x3c800000) result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xf;
    if (magnitude >= 0x43e00000) result = 0x7e;
    return static_cast<Bits>(result | (bits >> 24 & 0x80));
  }

 private:
  static constexpr uint32_t exponent_shift = (127 - 7) << 23;
};

/// Ties go to even. For magnitudes below 2^22, and with no call into libm.
inline int nearest_integer(float value) { return std::bit_cast<int32_t>(value + 0x1.8p23F) - 0x4b400000; }

/// Two's complement, or unsigned. It saturates, and takes a NaN for 0, as the GPU's conversions do.
template <int bit_count, bool is_signed = true>
struct Integer {
  using Bits = uint8_t;
  static constexpr int width = bit_count;
  static constexpr int lowest = is_signed ? -(1 << (width - 1)) : 0;
  static constexpr int largest = lowest + (1 << width) - 1;

  static float to_float(Bits bits) { return static_cast<float>(((bits - lowest) & mask) + lowest); }
  static Bits from_float(float value) {
    return std::isnan(value) ? 0 : nearest_integer(std::clamp<float>(value, lowest, largest)) & mask;
  }

 private:
  static constexpr int mask = (1 << width) - 1;
};

template <class Element>
float load_float(const std::byte* array, int64_t index) {
  return Element::to_float(load<typename Element::Bits>(array, index));
}

/// Calls `work` with an `Fp32`, `Fp16` or `Bf16`, so that its loop is compiled for each.
template <class Work>
decltype(auto) with_element(DType dtype, Work&& work) {
  if (dtype == DType::fp32) return work(Fp32{});
  if (dtype == DType::fp16) return work(Fp16{});
  return work(Bf16{});
}

}  // namespace nmgen
