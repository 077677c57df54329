// Weights of any pattern and type, arranged for one lane to a row.
//
// A record is a few consecutive groups of one row: their values, and then their positions as the packed file has them.
// A chunk interleaves the records of 32 rows, so that a warp loads it 16 bytes to a lane, and what is left word by
// word. Chunks run along k, and then down the rows.
//
//   record   | values ...           | positions |
//   chunk    | words 0-3 of rows 0..31 | words 4-7 of rows 0..31 | word 8 of rows 0..31 | word 9 of rows 0..31 |
//
// Rows that share a grain each hold a copy of its position.
#pragma once

#include "base.cuh"

namespace kernels {

struct RecordLayout {
  static constexpr int rows = warp_size;

  int keep;
  int group;
  int grain_columns;
  int value_bits;
  int position_bits;  ///< For each group.
  bool masked;        ///< Positions are one bit for each grain, not indices.
  int groups;         ///< In a record: a power of two.
  int k;

  constexpr int index_bits() const { return position_bits / keep; }
  constexpr int values() const { return groups * keep * grain_columns; }
  constexpr int columns() const { return groups * group * grain_columns; }
  constexpr int value_words() const { return ceil_div(values() * value_bits, 32); }
  constexpr int words() const { return value_words() + ceil_div(groups * position_bits, 32); }
  constexpr int vector_words() const { return words() / 4 * 4; }
  constexpr int chunk_bytes() const { return words() * 4 * rows; }
  constexpr int steps() const { return ceil_div(k, columns()); }
  constexpr i64 chunk_offset(i64 strip, int step) const { return (strip * steps() + step) * chunk_bytes(); }

  /// A window is as many groups as have one lane for each grain, or one group that takes two turns of the lanes.
  constexpr int window_groups() const {
    int count = groups;
    while (count > 1 && count * group > warp_size) count /= 2;
    return count;
  }
  constexpr int window_grains() const { return window_groups() * group; }
  constexpr int window_turns() const { return ceil_div(window_grains(), warp_size); }
  constexpr int windows() const { return groups / window_groups(); }

  /// Where in a chunk a word of a row's record lies.
  constexpr int word_offset(int row, int word) const {
    return word < vector_words() ? (word / 4 * rows + row) * 16 + word % 4 * 4 : (word * rows + row) * 4;
  }

  /// Up to 32 bits of a record's positions. `word(i)` is the record's word i.
  template <class Word>
  constexpr u32 position_field(const Word& word, int first_bit, int bits) const {
    if (bits == 0) return 0;
    const int first = value_words() + first_bit / 32;
    const int shift = first_bit % 32;
    u32 field = word(first) >> shift;
    if (shift + bits > 32) field |= word(first + 1) << (32 - shift);
    return bits == 32 ? field : field & ((1U << bits) - 1);
  }
};

}  // namespace kernels
