// The conversions of ptx/numbers.cuh.
#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

#include "formats/element.hpp"
#include "tests/emulator/instructions/common.hpp"

namespace nmgen::emulator::instructions {
namespace {

u32 round_to_fp8(float value) {
  if (std::isnan(value)) return 0x7f;
  const float magnitude = std::min(std::abs(value), 448.0F);
  const int exponent = std::max(std::ilogb(magnitude), -6);
  const int eighths = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
  return (std::signbit(value) ? 0x80 : 0) | (8 * (exponent + 6) + eighths);
}

}  // namespace

// A GPU's conversions give one NaN, with every bit set but the sign.

float fp16_to_float(u16 bits) {
  const float value = Fp16::to_float(bits);
  return std::isnan(value) ? std::bit_cast<float>(0x7fffffff) : value;
}

u16 round_to_fp16(float value) { return std::isnan(value) ? 0x7fff : Fp16::from_float(value); }
u16 round_to_bf16(float value) { return std::isnan(value) ? 0x7fff : Bf16::from_float(value); }

float fp8_to_float(u8 bits) {
  if ((bits & 0x7f) == 0x7f) return std::bit_cast<float>(0x7fffffff);
  return 256 * Fp16::to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

u32 round_to_fp8_pair(float low, float high, Site site) {
  const Target& target = enter("a conversion to fp8", site).cluster().launch.target;
  if (target.arch < 89) fault("it needs sm_89 or later, not {}", target.arch_name());
  return round_to_fp8(low) | round_to_fp8(high) << 8;
}

int round_to_int(float value) {
  return std::isnan(value) ? 0 : static_cast<int>(std::clamp<double>(std::nearbyint(value), INT_MIN, INT_MAX));
}

}  // namespace nmgen::emulator::instructions
