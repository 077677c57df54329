// The host's side of templates/linear/sliced_tile.cuh.
#pragma once

#include "generator/linear/family.hpp"

namespace nmgen {

struct SlicedTile {
  int row_tile;
  int token_tile;
  int warps;
  int split;
  int depth;

  int steps;
  int scratch_bytes = 0;  ///< For each warp.
  int registers = 0;      ///< That each thread's mainloop holds data in.

  // Of one warp's step.
  double step_bytes = 0;
  double step_cycles = 0;  ///< As a share of its multiprocessor's.
  int step_terms = 0;      ///< That it adds to each sum on the CUDA cores.

  /// `own` are the mainloop's further constants.
  std::optional<Design> design(const LinearProblem& problem, const Target& target, Constants own = {}) const;
};

/// How many blocks of a cluster divide k.
Axis split_axis(const Target& target);

}  // namespace nmgen
