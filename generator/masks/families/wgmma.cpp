// Attention over a mask on Hopper: warp-specialised, with TMA and wgmma.
#include "generator/masks/family.hpp"

namespace nmgen {
namespace {

using kernels::masks::RowTerms;

std::vector<Axis> axes(const MaskProblem& problem, const Target& target) {
  if (!target.has_wgmma()) return {};
  std::vector<Axis> all = {{"pingpong", {1, 0}}, {"persistent", {1, 0}}};
  for (const MaskSweepShape& shape : MaskSweepShape::all_of(problem, target)) {
    all.push_back({shape.step_axis(), problem.options.quantised ? std::vector{tile_size} : std::vector{128, 64, 32}});
  }
  return all;
}

int shared_bytes_of(const MaskSweepShape& shape, int step, int own_stages, int stages) {
  constexpr int barriers_and_places = 640;
  const int terms = shape.by_columns ? step / RowTerms::rows : 1;
  const int stage = 2 * shape.tile_bytes(step) + sizeof(kernels::masks::Pattern) + terms * sizeof(RowTerms);
  return own_stages * shape.own_bytes(tile_size) + stages * stage + barriers_and_places;
}

/// A second stage of own tiles hides the start of an item, but is not worth a third of streamed ones.
std::optional<MaskSweep> sweep_of(const MaskSweepShape& shape, const MaskProblem& problem, const Target& target,
                                  const Tiling& tiling) {
  const int step = tiling[shape.step_axis()];
  const auto most_stages = [&](int own_stages, int stages) {
    while (stages > 0 && shared_bytes_of(shape, step, own_stages, stages) > target.shared_bytes()) --stages;
    return stages;
  };
  const int own_stages = most_stages(2, 3) == most_stages(1, 3) ? 2 : 1;
  const int stages = most_stages(own_stages, 4);
  const int weights = shape.is_forward ? step / 4 : 0;
  const int extras = step < tile_size ? 0 : (problem.options.bias ? 24 : 0) + (problem.options.dropout ? 16 : 0);
  if (stages < 2 || shape.accumulators(step) + weights + extras > 192) return std::nullopt;  // More would spill.

  const std::string_view pass = problem.options.quantised ? "quantised" : shape.is_forward ? "forward" : "backward";
  return MaskSweep{.shape = shape,
                   .function = "masks::warpgroup_" + std::string(pass),
                   .header = "masks/warpgroup_" + std::string(pass) + ".cuh",
                   .step = step,
                   .threads = 384,
                   .shared_bytes = shared_bytes_of(shape, step, own_stages, stages),
                   .uses_tma = true,
                   .is_persistent = tiling["persistent"] == 1,
                   .constants = {{"own_stages", own_stages},
                                 {"stages", stages},
                                 {"pingpong", tiling["pingpong"]},
                                 {"quantised", problem.options.quantised}}};
}

std::optional<MaskDesign> design(const MaskProblem& problem, const Target& target, const Tiling& tiling) {
  // These are reckoned, and not fitted to trials.
  constexpr double step_cycles = 300;
  constexpr double block_cycles = 3000;
  constexpr double without_turns = 1.05;
  constexpr double uneven_rounds = 1.5;  // A persistent block keeps its share of items, however long one is.

  MaskDesign found;
  for (const MaskSweepShape& shape : MaskSweepShape::all_of(problem, target)) {
    const std::optional<MaskSweep> sweep = sweep_of(shape, problem, target, tiling);
    if (!sweep) return std::nullopt;
    const double tile_cycles = shape.product_cycles() + step_cycles * tile_size / sweep->step;
    found.cost.cycles += typical_mask_rounds * problem.kind.swept_tiles(sweep->step) * tile_cycles *
                         (tiling["pingpong"] == 1 ? 1 : without_turns) *
                         (sweep->is_persistent && problem.kind.uneven ? uneven_rounds : 1);
    found.cost.idle_cycles += block_cycles * (sweep->is_persistent ? 1 : typical_mask_rounds);
    found.sweeps.push_back(*sweep);
  }
  return found;
}

}  // namespace

MaskFamily mask_wgmma_family() { return {"mask_wgmma", axes, design}; }

}  // namespace nmgen
