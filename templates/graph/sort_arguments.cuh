// What the host passes to the kernels that scan and sort.
#pragma once

#include "base.cuh"

namespace kernels {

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
