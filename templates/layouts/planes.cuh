// Where the bits of narrow codes lie in a lane's words, so that they take no padding and few instructions.
//
// A bundle is 32 codes in as many words as a code has bits. The two halves of a word are alike, and hold the two codes
// of a word of 16-bit operands. Those are read where the operand wants them, from a rotation of the word. The bits that
// no rotation can use are planes of further codes, and are first merged into a word of their own. For 3 bits:
//
//   stored words 0, 1 and 2   | plane: 4 bits     | code | code | code | code |
//   merged word 3                                 | plane 2 | plane 1 | plane 0 |, which is four codes again
#pragma once

#include "base.cuh"

namespace kernels {

enum class Coding {
  none,      ///< Whole bytes or int4, which need no planes.
  integer,   ///< With half its range added, and low in a 16-bit number.
  floating,  ///< A sign and a magnitude, each where a 16-bit number has its own.
  table,     ///< Three bits that pick a byte, in a nibble of their own, and a fourth at the top of a byte.
  nibbles,   ///< NF4, renumbered as in `nf4_code_of`.
};

/// The code that a stored nibble stands for. Nibbles 8 apart have numbers whose bytes agree in their top bits, which
/// halves the work of choosing between them: see linear/atoms/plane_codes.cuh.
constexpr u32 nf4_code_of(u32 nibble) { return 0x5678'defa'4321'cb90 >> 4 * nibble & 15; }

constexpr u32 rotate_left(u32 word, int count) { return word << (count & 31) | word >> (-count & 31); }

/// In word `word`, once that is rotated left.
struct CodePlace {
  int word;
  int rotation;
  int low_bit;  ///< Of all its bits but the top one.
  int top_bit;
};

/// The bits of a merged word that a rotation of a stored one gives.
struct Plane {
  int word;
  int rotation;
  u32 mask;
};

struct CodePlanes {
  static constexpr int codes = 32;
  static constexpr u32 both = 0x10001;

  Coding coding;
  int bits;
  bool is_fp16;  ///< The operands, or else they are bf16.

  /// Integers that share a byte are read from one rotation, and their scales make up for their places.
  constexpr int window_codes() const { return 8 / bits; }

  constexpr CodePlace place(int code) const {
    if (coding == Coding::nibbles) return {code / 8, 0, code % 8 * 4, code % 8 * 4 + 3};
    if (coding == Coding::table) return {code / 8, 0, code % 8 * 4, code % 4 * 8 + 7 - code % 8 / 4 * 4};
    const CodePlace low = coding == Coding::integer ? integer_place(code / 2) : float_place(code / 2);
    return {low.word, low.rotation, low.low_bit + code % 2 * 16, low.top_bit + code % 2 * 16};
  }

  /// From the bits that are stored. Flipping the top bit of two's complement adds half the range.
  constexpr u32 portable(u32 stored) const {
    return coding == Coding::nibbles   ? nf4_code_of(stored)
           : coding == Coding::integer ? stored ^ 1U << (bits - 1)
                                       : stored;
  }

  /// They are numbered after the stored ones.
  constexpr int merged_words() const {
    if (coding == Coding::table || coding == Coding::nibbles) return 0;
    return place(codes - 1).word + 1 - bits;
  }

  /// In each merged word.
  constexpr int planes() const {
    if (coding == Coding::floating) return bits / 2;
    return merged_words() == 0 ? 0 : bits / merged_words();
  }

  constexpr Plane plane(int merged, int i) const {
    const int word = merged * planes() + i;
    if (coding == Coding::integer) {
      const int spare = 16 % window_bits();
      return {word, (i + 1) * spare - 16, (((1U << spare) - 1) << i * spare) * both};
    }
    if (bits == 6)
      return is_fp16 ? Plane{word, 2 + 2 * i, rotate_left(0x8181 * both, 2 * i)}
                     : Plane{word, 4 + 4 * i, rotate_left(0x8007 * both, 4 * i)};
    if (is_fp16) return i == 0 ? Plane{merged, -3, 0x0e0e * both} : Plane{merged, 7, 0x8080 * both};
    return {word, 2 * i, (0x0603U << 2 * i) * both};
  }

 private:
  constexpr int window_bits() const { return window_codes() * bits; }

  constexpr CodePlace integer_place(int pair) const {
    const int window = pair / window_codes();
    const int windows = 16 / window_bits();
    const int low_bit = pair % window_codes() * bits;
    return {window / windows, -(window % windows) * window_bits(), low_bit, low_bit + bits - 1};
  }

  /// A sign lies apart from its magnitude, so few rotations of that shape fit in 16 bits. Those of E2M1 in bf16 leave
  /// bits 0, 1, 9 and 10, and two such planes make two more codes.
  constexpr CodePlace float_place(int pair) const {
    if (bits == 6) return {pair / 2, pair % 2 * (is_fp16 ? 8 : 5), is_fp16 ? 8 : 5, 15};
    if (is_fp16) return {pair / 4 + (pair % 4 < 2 ? 0 : bits), pair % 2 * 8, 9, 15};
    const int own = pair % 8;
    if (own >= 6) return {bits + pair / 8, own == 6 ? 6 : 12, 6, 15};
    return {pair / 8 * 2 + own / 3, own % 3 == 0 ? 0 : own % 3 == 1 ? 4 : 10, 6, 15};
  }
};

/// Between a bundle and the codes of the portable form, for those who learn the planes only at run time.
class BundleCoder {
 public:
  /// The stored words, and then the merged ones.
  struct Words {
    u32 at[8];
  };

  constexpr explicit BundleCoder(const CodePlanes& planes)
      : format_(planes),
        bits_(planes.bits),
        word_planes_(planes.planes()),
        plane_count_(planes.merged_words() * word_planes_) {
    for (int code = 0; code < CodePlanes::codes; ++code) places_[code] = planes.place(code);
    for (int i = 0; i < plane_count_; ++i) planes_[i] = planes.plane(i / word_planes_, i % word_planes_);
    for (u32 nibble = 0; nibble < 16; ++nibble) nibbles_ |= u64{nibble} << 4 * nf4_code_of(nibble);
  }

  /// Where there are zeros so far. `split` must follow the last.
  constexpr void add(Words& words, int index, u32 code) const {
    const CodePlace& place = places_[index];
    code = format_.coding == Coding::nibbles ? nibbles_ >> 4 * code & 15 : format_.portable(code);
    const u32 spread = (code & low_mask()) << place.low_bit | code >> (bits_ - 1) << place.top_bit;
    words.at[place.word] |= rotate_left(spread, -place.rotation);
  }

  constexpr void split(Words& words) const {
    for (int i = 0; i < plane_count_; ++i)
      words.at[planes_[i].word] |=
          rotate_left(words.at[bits_ + i / word_planes_] & planes_[i].mask, -planes_[i].rotation);
  }

  /// The merged words start as zeros.
  constexpr void merge(Words& words) const {
    for (int i = 0; i < plane_count_; ++i)
      words.at[bits_ + i / word_planes_] |=
          rotate_left(words.at[planes_[i].word], planes_[i].rotation) & planes_[i].mask;
  }

  constexpr u32 code(const Words& merged, int index) const {
    const CodePlace& place = places_[index];
    const u32 word = rotate_left(merged.at[place.word], place.rotation);
    return format_.portable((word >> place.low_bit & low_mask()) | (word >> place.top_bit & 1) << (bits_ - 1));
  }

 private:
  constexpr u32 low_mask() const { return (1U << (bits_ - 1)) - 1; }

  CodePlanes format_;
  int bits_;
  u64 nibbles_ = 0;  ///< That of each NF4 code.
  int word_planes_;
  int plane_count_;
  CodePlace places_[CodePlanes::codes] = {};
  Plane planes_[8] = {};
};

}  // namespace kernels
