// The work of building a graph's indices, as the host passes it. A job is called for every index below its `count`.
#pragma once

#include "base.cuh"
#include "graph/index.cuh"

namespace kernels {

struct Clear {
  int count;
  int* to;

  void operator()(int i) const { to[i] = 0; }
};

/// Narrows the caller's ids, and raises a flag if any is out of range.
struct CopyIds {
  int count;
  const void* from;
  bool is_wide;
  int limit;
  bool are_offsets;  ///< Then they must rise from 0 to `limit` - 1.
  int* to;
  int* has_fault;

  constexpr i64 id(int i) const {
    return is_wide ? static_cast<const i64*>(from)[i] : static_cast<const int*>(from)[i];
  }

  constexpr bool is_valid(int i) const {
    if (id(i) < 0 || id(i) >= limit) return false;
    return !are_offsets || ((i == 0 ? id(i) == 0 : id(i) >= id(i - 1)) && (i + 1 < count || id(i) == limit - 1));
  }

  void operator()(int i) const {
    const bool valid = is_valid(i);
    if (!valid) *has_fault = 1;
    to[i] = valid ? static_cast<int>(id(i)) : 0;
  }
};

/// How many of the rising values lie below `first` + i · `step`. That turns sorted ids into offsets, and back.
struct CountBelow {
  int count;
  const int* values;
  int length;
  int first;
  int step;
  int* to;

  void operator()(int i) const {
    int low = 0;
    for (int high = length; low < high;) {
      const int middle = low + (high - low) / 2;
      if (values[middle] < first + i * step) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    to[i] = low;
  }
};

template <class T>
struct Gather {
  int count;
  const T* from;
  const int* places;
  T* to;

  void operator()(int i) const { to[i] = from[places[i]]; }
};

using GatherIds = Gather<int>;
using GatherPieces = Gather<Piece>;

struct InvertOrder {
  int count;
  const int* order;
  int* places;

  void operator()(int i) const { places[order[i]] = i; }
};

// Jobs that cut rows into pieces. Each is called for every place in the order of the rows.

/// Below 256, and rising with the length: by ones at first, and then by an eighth.
constexpr int length_class(int length) {
  int octaves = 0;
  for (; length >= 16; length /= 2) ++octaves;
  return 8 * octaves + length;
}

struct Cutting {
  const int* offsets;
  int longest;
  const int* order;  ///< Null for the rows' own.

  int row_at(int place) const { return order != nullptr ? order[place] : place; }

  /// Few threads share the merging of a row's pieces, so a huge row gets longer ones.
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

  void operator()(int place) const {
    const int row = cutting.row_at(place);
    const int pieces = ceil_div(cutting.offsets[row + 1] - cutting.offsets[row], cutting.piece_length(row));
    extra_pieces[place] = pieces > 1 ? pieces - 1 : 0;
    is_split[place] = pieces > 1 ? 1 : 0;
  }
};

struct WritePieces {
  static constexpr int classes = 256;

  int count;
  Cutting cutting;
  const int* extra_before;
  const int* split_before;
  int granule;       ///< Lengths that round up to the same multiple of this count as equal, and so keep their order.
  int stretch_rows;  ///< Zero if all are one stretch.
  Piece* pieces;
  int* keys;  ///< Sorting by these puts each stretch's longest first.
  Piece* split_rows;

  void operator()(int place) const {
    const int row = cutting.row_at(place);
    const int length = cutting.piece_length(row);
    const int extra = extra_before[place + 1] - extra_before[place];
    const int first_slot = extra_before[place] + split_before[place];
    if (extra > 0) split_rows[split_before[place]] = {row, first_slot, first_slot + extra + 1, -1};
    for (int i = 0; i <= extra; ++i) {
      const int begin = cutting.offsets[row] + i * length;
      const int taken = smaller(length, cutting.offsets[row + 1] - begin);
      pieces[place + extra_before[place] + i] = {row, begin, begin + taken, extra > 0 ? first_slot + i : -1};
      keys[place + extra_before[place] + i] =
          (stretch_of(place, taken) + 1) * classes - 1 - length_class(ceil_div(taken, granule));
    }
  }

  /// A long piece that started late would hold up the GPU, so those come before all others, as stretch 0.
  int stretch_of(int place, int length) const {
    const bool is_long = length > larger(cutting.longest / 8, 128);
    return stretch_rows == 0 || is_long ? 0 : 1 + place / stretch_rows;
  }
};

// The arguments of the kernels that scan and sort.

/// Works on runs of values, a block to each.
struct Scan {
  static constexpr int threads = 256;
  static constexpr int run = 16 * threads;

  int count;
  int* values;            ///< One more than `count`. Each becomes the sum of those before it.
  int* run_sums;          ///< If not null, only these are written.
  const int* run_starts;  ///< The scanned sums of the runs, or null if there is one run.
};

/// One pass of a stable sort, on one digit of the keys. It works on runs of keys, a warp to each.
struct SortPass {
  static constexpr int threads = 128;
  static constexpr int run = 16 * warp_size;
  static constexpr int digit_bits = 8;
  static constexpr int digits = 1 << digit_bits;

  int count;
  int shift;
  const int* keys;
  const int* values;  ///< If null, each key's place.
  int* tallies;       ///< [digits, runs]
  int* sorted_keys;   ///< If null, the tallies are written. Otherwise they have been scanned, and say where keys go.
  int* sorted_values;
};

}  // namespace kernels
