// Weights at 2:4 or dense, in the order that the tensor cores take them.
//
// An atom is 16 rows by 64 or 128 columns. Atoms run along k, and then down the rows, so 16 rows make one contiguous
// strip. A fragment is the operand of one instruction: 32 bytes of each row, and four words in each lane. The hardware
// takes the even rows as its rows 0-7 and the odd ones as 8-15, so the two rows whose sums meet in a lane are adjacent.
//
// Values that are operands already lie in two halves, the even rows and then the odd ones:
//
//   half          | matrix 0 | matrix 1 | matrix 2 | ... | metadata of 16 lanes |
//
// A matrix is 16 bytes from each of eight rows, which wgmma reads in place and of which each lane loads one word for
// mma. Two from each half make a fragment.
//
// Codes, which are narrower than operands, lie lane by lane. One stored word expands to two or four of a fragment's.
//
//   coded atom    | 16 bytes of lanes 0..31 | ... | metadata of 32 lanes | scales | zero points |
//
// Integer codes are stored with half their range added. A scale or zero point is 16 bits for each row of each group.
// The scales of narrow integers that expand to bf16 are normalised: stored times 2^127 / a power of two, the row's
// scale.
//
// Narrow codes other than int4 lie in the bundles of layouts/planes.cuh. Their scales keep their own width, and those
// of a pair of rows lie together, for one load.
#pragma once

#include "layouts/planes.cuh"

namespace kernels {

/// What an atom's group scales are. A row keeps two scales of a byte in 16 bits, rotated left by `scale_rotation`.
enum class AtomScales {
  halves,
  floats,
  e8m0,  ///< For 16-bit operands, less the row's largest and plus 254.
  e4m3,  ///< As bits 7 to 14 of that number times 128 in fp16, which is never subnormal.
};

struct AtomLayout {
  static constexpr int rows = 16;
  static constexpr int matrix_bytes = 128;
  static constexpr int x_tile_bytes = 128;  ///< Of each token. Kernels move x in tiles this wide.

  bool sparse;
  int k;
  int value_bits = 16;
  int operand_bits = 16;
  int group_columns = 128;
  bool has_scales = false;       ///< With two levels, an fp16 number, or a byte and then the zero point plus 8.
  bool has_zero_points = false;  ///< As operands.

  Coding coding = Coding::none;
  bool is_fp16 = false;  ///< The layer. Only planes need to know.
  AtomScales scale_type = AtomScales::halves;

  constexpr bool is_coded() const { return value_bits < operand_bits; }
  constexpr bool has_planes() const { return coding != Coding::none; }
  constexpr CodePlanes planes() const { return {coding, value_bits, is_fp16}; }
  constexpr int columns() const { return value_bits < 8 || operand_bits == 8 ? 128 : 64; }
  constexpr int x_tiles() const { return columns() * operand_bits / 8 / x_tile_bytes; }
  constexpr int fragments() const { return x_tiles() * (sparse ? 2 : 4); }
  constexpr int values_per_row() const { return sparse ? columns() / 2 : columns(); }
  constexpr int value_bytes() const { return rows * values_per_row() * value_bits / 8; }
  constexpr int metadata_words() const { return sparse ? columns() / 64 : 0; }  ///< In each lane.
  constexpr int groups() const { return ceil_div(columns(), group_columns); }
  constexpr int lane_words() const { return value_bytes() / warp_size / 4; }
  constexpr int scale_bits() const {
    return scale_type == AtomScales::halves ? 16 : scale_type == AtomScales::floats ? 32 : 8;
  }
  constexpr int scale_rotation() const {
    return operand_bits == 8 ? 0 : scale_type == AtomScales::e4m3 && !is_fp16 ? 4 : 7;
  }

  /// In bf16, an E4M3 scale of zero is read as a tiny one.
  constexpr bool clears_unscaled_codes() const { return scale_type == AtomScales::e4m3 && !is_fp16; }
  constexpr int group_values() const { return sparse ? group_columns / 2 : group_columns; }

  /// Of a pair of rows, with their zero points.
  constexpr int scale_words() const {
    return (has_scales ? groups() * scale_bits() / 16 : 0) + (has_zero_points ? groups() : 0);
  }

  constexpr int atom_bytes() const { return scales_offset() + rows / 2 * scale_words() * 4; }
  constexpr int half_bytes() const { return atom_bytes() / 2; }
  constexpr int steps() const { return ceil_div(k, columns()); }
  constexpr i64 atom_offset(i64 strip, int step) const { return (strip * steps() + step) * atom_bytes(); }

  // The rest are places in an atom.

  /// Of one of a fragment's four matrices, in the order of mma's registers.
  constexpr int matrix_offset(int fragment, int matrix) const {
    return matrix % 2 * half_bytes() + (2 * fragment + matrix / 2) * matrix_bytes;
  }

  /// How many of a lane's words lie together with one of them: four, and at the end two or one.
  constexpr int load_words(int word) const {
    return word < lane_words() / 4 * 4 ? 4 : word < lane_words() / 2 * 2 ? 2 : 1;
  }

  constexpr int stored_word_offset(int lane, int word) const {
    const int width = has_planes() ? load_words(word) : 4;
    return (word / width * warp_size + lane) * (width * 4) + word % width * 4;
  }

  /// The first bit of a row's stored value.
  constexpr int value_bit(int row, int value) const {
    const int per_word = 32 / operand_bits;
    const int lane = lane_of(row, value);
    const int word = value / per_word / 4 * 2 + row % 2;
    const int in_word = value % per_word * operand_bits;
    if (!is_coded()) return 8 * (matrix_offset(word / 4, word % 4) + 4 * lane) + in_word;
    const int parts = operand_bits / value_bits;
    return 8 * stored_word_offset(lane, word / parts) + in_word + word % parts * value_bits;
  }

  // Codes that expand to fp8 are a sign and a magnitude. A part's four magnitudes are adjacent nibbles, which index a
  // table, and its signs are the top bits of every other nibble.
  static constexpr int magnitude_bit(int bit) { return bit / 32 * 32 + bit % 8 * 4 + bit % 32 / 8 * 4; }
  static constexpr int sign_bit(int bit) { return bit / 8 * 8 + 7 - bit % 8; }

  /// Adds a code of the portable form to a coded atom, where there are zeros so far. No field crosses a byte.
  constexpr void add_code(u8* atom, int bit, u32 code, bool is_integer, bool expands_to_fp8) const {
    const auto add = [&](int first, u32 field) { atom[first >> 3] |= field << (first & 7); };
    if (expands_to_fp8) {
      add(magnitude_bit(bit), code < 8 ? code : 16 - code);
      add(sign_bit(bit), code / 8);
    } else {
      add(bit, is_integer ? code ^ 1U << (value_bits - 1) : code);  // That adds half the range.
    }
  }

  /// A lane's codes are counted in the order of its words of operands.
  constexpr int lane_code(int row, int value) const {
    const int per_word = 32 / operand_bits;
    return (value / per_word / 4 * 2 + row % 2) * per_word + value % per_word;
  }

  constexpr int lane_of(int row, int value) const { return row / 2 * 4 + value / (32 / operand_bits) % 4; }

  /// Calls `visit(lane, first_word, for_each_code)` for each bundle that a row has a share in. `for_each_code(own)`
  /// calls `own(index, value)` for each of the row's codes there.
  template <class Visit>
  constexpr void for_each_bundle(int row, Visit visit) const {
    const int per_word = 32 / operand_bits;
    const int bundle_values = 2 * CodePlanes::codes;
    for (int first = 0; first < values_per_row(); first += bundle_values) {
      for (int quarter = 0; quarter < 4; ++quarter) {
        visit(row / 2 * 4 + quarter, first / bundle_values * value_bits, [&](auto own) {
          int value = first + quarter * per_word;
          for (int index = row % 2 * per_word; index < CodePlanes::codes;
               index += 2 * per_word, value += 4 * per_word) {
            for (int i = 0; i < per_word; ++i) own(index + i, value + i);
          }
        });
      }
    }
  }

  /// Adds a row's codes to planes, where there are zeros so far. `code_of(value)` is in the portable form.
  template <class Code>
  void add_row(u8* atom, int row, const BundleCoder& coder, Code code_of) const {
    for_each_bundle(row, [&](int lane, int first_word, auto for_each_code) {
      BundleCoder::Words words = {};
      for_each_code([&](int index, int value) { coder.add(words, index, code_of(value)); });
      coder.split(words);
      for (int i = 0; i < value_bits; ++i)
        *reinterpret_cast<u32*>(atom + stored_word_offset(lane, first_word + i)) |= words.at[i];
    });
  }

  constexpr int lane_metadata_offset(int lane, int word) const {
    if (is_coded()) return value_bytes() + (word * warp_size + lane) * 4;
    return lane / 16 * half_bytes() + value_bytes() / 2 + (word * 16 + lane % 16) * 4;
  }

  /// Of the 16 bits that place a row's values in columns 16·part and on, two bits for each.
  constexpr int metadata_offset(int row, int part) const {
    const int lane = operand_bits == 16 ? part % 4 : part % 4 / 2 * 2 + row % 2;
    return lane_metadata_offset(row / 2 * 4 + lane, part / 4) + (operand_bits == 16 ? row : part) % 2 * 2;
  }

  constexpr int scales_offset() const { return value_bytes() + warp_size * 4 * metadata_words(); }

  constexpr int scale_offset(int row, int group) const {
    if (!has_planes()) return scales_offset() + (group * rows + row) * 2;
    const int of_pair = scales_offset() + row / 2 * scale_words() * 4;
    if (scale_bits() == 8) return of_pair + (group / 2 * 2 + row % 2) * 2 + group % 2;
    return of_pair + (group * 2 + row % 2) * scale_bits() / 8;
  }

  constexpr int zero_point_offset(int row, int group) const {
    return scale_offset(row, group + (has_scales ? groups() : 0));
  }
};

}  // namespace kernels
