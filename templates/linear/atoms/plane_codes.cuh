// Dequantises the codes of layouts/planes.cuh, as linear/atoms/codes.cuh does others.
//
// `dequantise(word, part, row)` takes a word that is rotated already, and whose other bits may be anything. `part`
// counts the words of operands that are made of it, and the even ones are the first row's.
#pragma once

#include "layouts/planes.cuh"
#include "linear/atoms/codes.cuh"
#include "numbers/floats.cuh"
#include "numbers/small_floats.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class T>
struct HalfFormat {
  static constexpr int mantissa_bits = is_same<T, fp16> ? 10 : 7;
  static constexpr int bias = is_same<T, fp16> ? 15 : 127;

  static constexpr u32 power_of_two(int exponent) { return (exponent + bias) << mantissa_bits; }

  /// The nearest to zero, or to a normal number below 2.
  static constexpr u32 nearest(double value) {
    if (value <= 0) return value == 0 ? 0 : 0x8000 | nearest(-value);
    int exponent = 0;
    for (; value < 1; value *= 2) --exponent;
    return power_of_two(exponent) + static_cast<u32>((value - 1) * (1 << mantissa_bits) + 0.5);
  }
};

/// Integers of any width. If the scales are normalised, they go the way of SubnormalCodes, and otherwise that of
/// WidenedCodes.
template <int Bits, class T, bool HasScales, bool HasZeroPoints, bool IsNormalised>
class IntegerCodes {
  using Half = HalfFormat<T>;
  static constexpr u32 both = 0x10001;
  static constexpr u32 half_range = 1 << (Bits - 1);
  static constexpr bool shares_byte = Bits <= 4;

 public:
  IntegerCodes(u32 scales, u32 zero_points) : scales_(scales), zero_points_(zero_points) {}

  u32 dequantise(u32 word, int part, int row) const {
    const int first_bit = shares_byte ? part % (8 / Bits) / 2 * 2 * Bits : 0;
    if constexpr (IsNormalised) {
      return as_subnormals(word, {first_bit}, row);
    } else {
      const bool fits = first_bit + (shares_byte ? 2 : 1) * Bits <= Half::mantissa_bits;
      return in_powers(fits ? word : word >> first_bit, {fits ? first_bit : 0}, row);
    }
  }

 private:
  /// Where the two rows' codes start. What follows from that is computed once for a group.
  struct Places {
    int first;

    constexpr int bit(int row) const { return first + (shares_byte ? row * Bits : 0); }
    constexpr u32 mask(int row) const { return ((2 * half_range - 1) << bit(row)) * both; }
    constexpr u32 ones() const { return 1U << bit(0) | 1U << (16 + bit(1)); }
    constexpr u32 powers(int exponent) const {
      return Half::power_of_two(exponent - bit(0)) | Half::power_of_two(exponent - bit(1)) << 16;
    }
  };

  u32 as_subnormals(u32 word, Places places, int row) const {
    const u32 pair = word & places.mask(row);
    const u32 scale = ptx::both_halves(shares_byte ? ptx::multiply_pairs<T>(scales_, places.powers(0)) : scales_, row);
    if constexpr (HasZeroPoints) {
      const u32 zeros = ptx::multiply_add_pairs<T>(zero_points_, places.ones(), half_range * places.ones());
      return ptx::multiply_pairs<T>(ptx::subtract_pairs<T>(pair, ptx::both_halves(zeros, row)), scale);
    } else {
      const u32 offsets = ptx::multiply_pairs<T>(scales_, (0x8000 | half_range) * both);
      return ptx::multiply_add_pairs<T>(pair, scale, ptx::both_halves(offsets, row));
    }
  }

  u32 in_powers(u32 word, Places places, int row) const {
    u32 zeros = places.powers(Half::mantissa_bits) + half_range * places.ones();
    if constexpr (HasZeroPoints) zeros = ptx::subtract_pairs<T>(zero_points_, zeros | 0x8000 * both);
    u32 pair = ptx::and_xor(word, places.mask(row), Half::power_of_two(Half::mantissa_bits - places.bit(row)) * both);
    pair = ptx::subtract_pairs<T>(pair, ptx::both_halves(zeros, row));
    return HasScales ? ptx::multiply_pairs<T>(pair, ptx::both_halves(scales_, row)) : pair;
  }

  u32 scales_;
  u32 zero_points_;
};

/// A small float whose exponent lies in the low bits of T's is too small by a power of two, subnormals and all.
/// Normalised scales make up for that.
template <class Codec, class T, bool HasScales, bool IsNormalised>
class FloatCodes {
  using Half = HalfFormat<T>;
  static constexpr u32 both = 0x10001;
  static constexpr int low_bit = Half::mantissa_bits - (Codec::width - 2) / 2;
  static constexpr u32 mask = (0x8000 | ((1 << (Codec::width - 1)) - 1) << low_bit) * both;

 public:
  FloatCodes(u32 scales, u32 /*zero_points*/) : scales_(scales) {}

  u32 dequantise(u32 word, int /*part*/, int row) const {
    u32 pair = word & mask;
    if constexpr (!IsNormalised)
      pair = ptx::multiply_pairs<T>(pair, Half::power_of_two(Half::bias - Codec::bias) * both);
    return HasScales ? ptx::multiply_pairs<T>(pair, ptx::both_halves(scales_, row)) : pair;
  }

 private:
  u32 scales_;
};

/// NF4, through tables of the low and high bytes of its numbers, eight in each. An fp32 scale multiplies as two parts.
///
/// For a nibble of 8 or more, `permute_bytes` gives its entry's top bit eight times. So the lower table gives a known
/// byte for an upper nibble, which the upper table's entry cancels, and no code need choose between them.
template <class T>
class Nf4Codes {
 public:
  Nf4Codes(u32 first_scale, u32 second_scale) {
    const float scales[] = {ptx::as_float(first_scale) * (1 / stretch), ptx::as_float(second_scale) * (1 / stretch)};
    scales_ = ptx::round_to_pair<T>(scales[0], scales[1]);
    remainders_ =
        ptx::round_to_pair<T>(scales[0] - value_in_word<T>(scales_, 0), scales[1] - value_in_word<T>(scales_, 1));
  }

  u32 dequantise(u32 word, int part, int row) const {
    const auto four_of = [&](u32 nibbles) { return part % 4 < 2 ? nibbles : ptx::high_half(nibbles); };
    const u32 lower = four_of(word);
    const u32 upper = four_of(word ^ 0x88888888);
    const u32 pair = ptx::permute_bytes(look_up<0>(lower, upper), look_up<1>(lower, upper), row == 0 ? 0x5140 : 0x7362);
    return ptx::multiply_add_pairs<T>(pair, ptx::both_halves(scales_, row),
                                      ptx::multiply_pairs<T>(pair, ptx::both_halves(remainders_, row)));
  }

 private:
  /// In fp16, the top bits agree only for this multiple of the numbers.
  static constexpr float stretch = is_same<T, fp16> ? 73 / 64.0F : 1;

  /// One byte of each of four nibbles' numbers. Zero is negative, as its partner is.
  static constexpr u32 table(int byte, int first) {
    u32 bytes = 0;
    for (int i = 0; i < 4; ++i) {
      const u32 number = HalfFormat<T>::nearest(double{stretch} * codecs::Nf4::to_float(nf4_code_of(first + i)));
      bytes |= ((number == 0 ? 0x8000 : number) >> 8 * byte & 0xff) << 8 * i;
    }
    return bytes;
  }

  static constexpr u32 top_bits(u32 bytes) { return (bytes >> 7 & 0x01010101) * 0xff; }

  template <int Byte>
  static u32 look_up(u32 lower, u32 upper) {
    constexpr u32 low[] = {table(Byte, 0), table(Byte, 4)};
    constexpr u32 high[] = {table(Byte, 8) ^ top_bits(low[0]), table(Byte, 12) ^ top_bits(low[1])};
    static_assert(top_bits(high[0] | high[1]) == 0);
    // prmt takes one constant. The assembler would make the other anew for each, unless it cannot tell that it is one.
    const u32 ten = ptx::highest_bit(ptx::thread_index() | 1024);
    return ptx::permute_bytes((low[0] ^ 10) ^ ten, low[1], lower) ^
           ptx::permute_bytes((high[0] ^ 10) ^ ten, high[1], upper);
  }

  u32 scales_;
  u32 remainders_;
};

/// From E2M1 to fp8, through a table of its magnitudes with a scale's exponent added. Each row's is the low byte of its
/// half, or the high one.
class MxLevels : public Fp8Levels {
 public:
  MxLevels(u32 scales, int byte) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 exponent = ptx::permute_bytes(scales, 0, 0x4440 + 2 * row + byte);
      const auto scaled = [&](u32 magnitudes, u32 ones) { return exponent * ones + (magnitudes - 127 * ones); };
      tables_[row][0] = scaled(0x3c383000, 0x08080800);
      tables_[row][1] = scaled(0x4c484440, 0x08080808);
    }
  }
};

}  // namespace kernels
