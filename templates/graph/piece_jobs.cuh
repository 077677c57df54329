// Jobs that cut rows into pieces. Each is called for every row.
#pragma once

#include "graph/index.cuh"

namespace kernels {

/// Below 256, and rising with the length: by ones at first, and then by an eighth.
constexpr int length_class(int length) {
  int octaves = 0;
  for (; length >= 16; length /= 2) ++octaves;
  return 8 * octaves + length;
}

struct Cutting {
  const int* offsets;
  int longest;

  /// One row's pieces are merged one after another, so a huge row gets longer ones.
  int piece_length(int row) const {
    int length = longest;
    while (i64{4} * length * length < offsets[row + 1] - offsets[row]) length *= 2;
    return length;
  }
};

struct CountPieces {
  int count;
  Cutting cutting;
  int* extra_pieces;  ///< Beyond the one that even an empty row has.
  int* is_split;

  void operator()(int row) const {
    const int pieces = ceil_div(cutting.offsets[row + 1] - cutting.offsets[row], cutting.piece_length(row));
    extra_pieces[row] = pieces > 1 ? pieces - 1 : 0;
    is_split[row] = pieces > 1 ? 1 : 0;
  }
};

struct WritePieces {
  int count;
  Cutting cutting;
  const int* extra_before;
  const int* split_before;
  int granule;  ///< Lengths that round up to the same multiple of this count as equal, and so keep their order.
  Piece* pieces;
  int* keys;  ///< Sorting by these puts the longest first.
  Piece* split_rows;

  void operator()(int row) const {
    const int length = cutting.piece_length(row);
    const int extra = extra_before[row + 1] - extra_before[row];
    const int first_slot = extra_before[row] + split_before[row];
    if (extra > 0) split_rows[split_before[row]] = {row, first_slot, first_slot + extra + 1, -1};
    for (int i = 0; i <= extra; ++i) {
      const int begin = cutting.offsets[row] + i * length;
      const int taken = smaller(length, cutting.offsets[row + 1] - begin);
      pieces[row + extra_before[row] + i] = {row, begin, begin + taken, extra > 0 ? first_slot + i : -1};
      keys[row + extra_before[row] + i] = 255 - length_class(ceil_div(taken, granule));
    }
  }
};

}  // namespace kernels
