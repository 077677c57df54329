// A family of attention over a mask gives one kernel for each sweep of templates/masks/arguments.cuh.
#pragma once

#include "generator/masks/problem.hpp"

namespace nmgen {

/// What follows from the problem alone.
struct MaskSweepShape {
  /// Those of the problem's pass, in order.
  static std::vector<MaskSweepShape> all_of(const MaskProblem& problem, const Target& target);

  bool is_forward = true;
  bool by_columns = false;
  int width = 0;        ///< d, rounded up to whole panels.
  int slice_width = 0;  ///< The results' features that one item makes. All of k's and v's would not fit in registers.
  int panels = 0;       ///< Of one streamed token in shared memory.

  int own_operands() const { return is_forward ? 1 : 2; }
  int own_panels() const { return width / 64; }
  int own_bytes(int tokens) const { return own_operands() * tokens * own_panels() * 128; }
  int tile_bytes(int tokens) const { return tokens * panels * 128; }

  /// The axis that says how many tokens a step streams.
  std::string_view step_axis() const { return by_columns ? "column_step" : "step"; }

  /// Those of a lane that hold its sums and a step's products.
  int accumulators(int step) const { return (by_columns ? slice_width : width / 2) + own_operands() * step / 2; }

  /// Of one multiprocessor for a tile, with its tensor cores never idle.
  double product_cycles() const;
};

struct MaskSweep {
  MaskSweepShape shape;
  std::string function;
  std::string header;
  int step = 0;
  int own_tokens = tile_size;
  int threads = 0;
  int resident = 1;
  int shared_bytes = 0;
  bool uses_tma = false;
  bool is_persistent = false;
  Constants constants;
};

struct MaskDesign {
  std::vector<MaskSweep> sweeps;
  Cost cost;
};

struct MaskFamily {
  std::string_view name;
  std::vector<Axis> (*axes)(const MaskProblem&, const Target&);
  std::optional<MaskDesign> (*design)(const MaskProblem&, const Target&, const Tiling&);
};

std::span<const MaskFamily> mask_families();

/// Costs are for a call that gives each multiprocessor so many rows of tiles.
constexpr int typical_mask_rounds = 8;

Recipe recipe_of(std::span<const MaskSweep> sweeps, const MaskProblem& problem, const Target& target);

}  // namespace nmgen
