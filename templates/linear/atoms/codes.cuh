// Dequantises words of codes to words of operands, with no conversion instruction, which would be several times slower.
//
// Each class holds what a lane needs of one group, for its two rows. `dequantise(word, part, row)` gives one of the two
// or four words of operands that a stored word holds. The even parts of four are the first row's.
#pragma once

#include "ptx/numbers.cuh"
#include "ptx/pairs.cuh"

namespace kernels {

/// To 16 bits. An integer put in the low bits of a suitable power of two is that power plus the integer.
template <class Code, class T, bool HasScales, bool HasZeroPoints>
class WidenedCodes {
  static constexpr bool is_fp16 = is_same<T, fp16>;
  static constexpr u32 both = 0x10001;
  static constexpr u32 power = (is_fp16 ? 0x6400 : 0x4300) * both;  ///< 1024 or 128.

  /// No power in bf16 has room for eight bits. There a byte alone is its value times 2^-133, as in SubnormalCodes.
  static constexpr bool is_subnormal = is_same<Code, int8> && !is_fp16;

  /// In fp16, the second row's 4-bit codes stay four bits higher, in a power that is a sixteenth. That saves shifts.
  static constexpr u32 sixteenth = 4 << 10;
  static constexpr u32 zero_codes = is_same<Code, int8> ? power + 128 * both
                                    : is_fp16           ? power + 8 + (((8 << 4) - sixteenth) << 16)
                                                        : power + 8 * both;

 public:
  WidenedCodes(u32 scales, u32 zero_points) : scales_(scales), zero_points_(zero_points) {
    if constexpr (!is_subnormal)
      zero_points_ = HasZeroPoints ? ptx::subtract_pairs<T>(zero_points, zero_codes | 0x8000 * both) : zero_codes;
  }

  u32 dequantise(u32 word, int part, int row) const {
    u32 pair;
    if constexpr (is_same<Code, fp8>) {
      // With its exponent in the low bits of T's, the number is too small by a power of two.
      const u32 high = part == 1 ? word : word << 8;
      pair = ptx::and_xor(high, 0x8000 * both, high >> (is_fp16 ? 1 : 4) & (is_fp16 ? 0x3f80 : 0x07f0) * both);
      pair = ptx::multiply_pairs<T>(pair, (is_fp16 ? 0x5c00 : 0x7b80) * both);
    } else if constexpr (is_subnormal) {
      // Times 2^126 and less 1 is the code over 128. Both steps are exact, and spare the pipe of logic and shifts.
      pair =
          ptx::multiply_add_pairs<T>(ptx::permute_bytes(word, 0, 0x4240 + 0x0101 * part), 0x7e80 * both, 0xbf80 * both);
      pair = ptx::multiply_pairs<T>(pair, power);
      if constexpr (HasZeroPoints) pair = ptx::subtract_pairs<T>(pair, ptx::both_halves(zero_points_, row));
    } else {
      pair = is_same<Code, int8> ? ptx::permute_bytes(word, power, 0x5250 + 0x0101 * part)
             : is_fp16 ? ptx::and_xor(word >> part / 2 * 8, (0xf << 4 * row) * both, power - row * sixteenth * both)
                       : ptx::and_xor(word >> 4 * part, 0xf * both, power);
      pair = ptx::subtract_pairs<T>(pair, ptx::both_halves(zero_points_, row));
    }
    return HasScales ? ptx::multiply_pairs<T>(pair, ptx::both_halves(scales_, row)) : pair;
  }

 private:
  u32 scales_;
  u32 zero_points_;
};

/// From 4 bits to bf16, in 9 instructions for four words where WidenedCodes takes 15. A byte alone is a subnormal
/// number or nearly, its value times 2^-133. So it needs no power to be subtracted, and without zero points one fused
/// multiply-add is exact until it rounds. The scales are normalised to make up for that factor.
template <bool HasZeroPoints>
class SubnormalCodes {
  static constexpr u32 both = 0x10001;

  // The second row's codes stay four bits higher, which saves shifts.
  static constexpr u32 ones = 0x00100001;
  static constexpr u32 one_and_sixteenth = 0x3d803f80;

 public:
  SubnormalCodes(u32 scales, u32 zero_points)
      : scales_(ptx::multiply_pairs<bf16>(scales, one_and_sixteenth)),
        offsets_(HasZeroPoints ? ptx::multiply_add_pairs<bf16>(zero_points, ones, 8 * ones)
                               : ptx::multiply_pairs<bf16>(scales, 0x8008 * both)) {}

  u32 dequantise(u32 word, int part, int row) const {
    const u32 pair = word >> part / 2 * 8 & (0xf << 4 * row) * both;
    const u32 scale = ptx::both_halves(scales_, row);
    const u32 offset = ptx::both_halves(offsets_, row);
    return HasZeroPoints ? ptx::multiply_pairs<bf16>(ptx::subtract_pairs<bf16>(pair, offset), scale)
                         : ptx::multiply_add_pairs<bf16>(pair, scale, offset);
  }

 private:
  u32 scales_;
  u32 offsets_;
};

/// From 4 bits to int8. One integer multiply-add serves four codes: each byte ends as its operand plus 128, which the
/// format keeps within a byte.
class Int8Levels {
 public:
  Int8Levels(u32 scales, u32 /*zero_points*/) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales_[row] = scales >> 16 * row & 0xff;
      offsets_[row] = (128 - (scales >> (16 * row + 8) & 0xff) * scales_[row]) * 0x01010101;
    }
  }

  u32 dequantise(u32 word, int part, int row) const {
    return ((word >> 4 * part & 0x0f0f0f0f) * scales_[row] + offsets_[row]) ^ 0x80808080;
  }

 private:
  u32 scales_[2];
  u32 offsets_[2];
};

/// From 4 bits to fp8, through a table of the scale's first eight multiples.
class Fp8Levels {
 public:
  Fp8Levels(u32 scales, u32 /*zero_points*/) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto multiples = [&](u32 two_in_fp16) {
        return ptx::multiply_pairs<fp16>(ptx::both_halves(scales, row), two_in_fp16);
      };
      tables_[row][0] = ptx::fp16_pairs_to_fp8(multiples(0x3c000000), multiples(0x42004000));
      tables_[row][1] = ptx::fp16_pairs_to_fp8(multiples(0x45004400), multiples(0x47004600));
    }
  }

  u32 dequantise(u32 word, int part, int row) const {
    const u32 indices = ptx::and_xor(word, 0x77777777, 0);  // Once for both parts, which a plain `&` is not.
    const u32 magnitudes = ptx::permute_bytes(tables_[row][0], tables_[row][1], indices >> 16 * part);
    return ptx::and_xor(word << 4 * part, 0x80808080, magnitudes);
  }

 protected:
  Fp8Levels() = default;

  u32 tables_[2][2];
};

}  // namespace kernels
