// Wᵀ as fragments for the tensor cores. Its rows keep no pattern, so they are dense, and are made in registers.
//
// A warp owns 32 columns of W, and takes a slice of 16 rows at a time. Lane 4g + t holds the four columns from 4g,
// which are one group of 2:4, so no lane needs another's values:
//
//                       column 4g     4g + 1      4g + 2      4g + 3
//   rows 2t, 2t + 1     | word 0    | word 1    | word 0    | word 1    |
//   rows 2t + 8, 2t + 9 | word 2    | word 3    | word 2    | word 3    |
//                       |      fragment 0       |      fragment 1       |
//
// `Config::Transposed` reads a slice from shared memory: from an atom of its first strip, which that of the next strip
// follows. It is in transposed_atoms.cuh, or for other layouts in scattered.cuh.
#pragma once

#include "linear/gradient/arguments.cuh"
#include "linear/scaling.cuh"
#include "numbers/floats.cuh"

namespace kernels {

struct TransposedSlice {
  Words4 fragments[2];

  /// The lane's word for one of its columns, and its first or second pair of rows.
  u32& word(int column, int half) { return fragments[column / 2].at[2 * half + column % 2]; }
};

/// How far each of a lane's four rows lies from row `2t · row_step` of the slice.
template <class Config>
constexpr int row_offset(int half, int second) {
  return (8 * half + second) * Config::row_step + Config::row_parity;
}

}  // namespace kernels
