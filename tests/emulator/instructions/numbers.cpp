// The conversions of ptx/numbers.cuh.
#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

#include "formats/numbers/codecs.hpp"
#include "tests/emulator/instructions/common.hpp"

namespace nmgen::emulator::instructions {

// A GPU's conversions give one NaN, with every bit set but the sign.

float fp16_to_float(u16 bits) {
  const float value = Fp16::to_float(bits);
  return std::isnan(value) ? std::bit_cast<float>(0x7fffffff) : value;
}

u16 round_to_fp16(float value) { return std::isnan(value) ? 0x7fff : Fp16::from_float(value); }
u16 round_to_bf16(float value) { return std::isnan(value) ? 0x7fff : Bf16::from_float(value); }

float fp8_to_float(u8 bits) { return Fp8::to_float(bits); }

u32 round_to_fp8_pair(float low, float high, Site site) {
  check_target_has_fp8(enter("round_to_fp8_pair", site));
  return Fp8::from_float(low) | Fp8::from_float(high) << 8;
}

int round_to_int(float value) {
  return std::isnan(value) ? 0 : static_cast<int>(std::clamp<double>(std::nearbyint(value), INT_MIN, INT_MAX));
}

}  // namespace nmgen::emulator::instructions
