// Attention over a mask on any GPU, with cp.async and mma.
#include "generator/masks/family.hpp"

namespace nmgen {
namespace {

std::vector<Axis> axes(const MaskProblem& problem, const Target& target) {
  if (problem.is_quantised_on(target)) return {};
  std::vector<Axis> all = {{"warps", {8, 4}}};
  for (const MaskSweepShape& shape : MaskSweepShape::all_of(problem, target)) {
    all.push_back({shape.step_axis(), {64, 32, 16}});
  }
  return all;
}

std::optional<MaskDesign> design(const MaskProblem& problem, const Target& target, const Tiling& tiling) {
  // These are reckoned, and not fitted to trials.
  constexpr double slowdown = 2;
  constexpr double step_cycles = 600;

  const int warps = tiling["warps"];
  const int own_tokens = 16 * warps;
  const int threads = warps * kernels::warp_size;
  MaskDesign found;
  for (const MaskSweepShape& shape : MaskSweepShape::all_of(problem, target)) {
    const int step = tiling[shape.step_axis()];
    const int shared_bytes = shape.own_bytes(own_tokens) + 4 * shape.tile_bytes(step);
    const int registers = shape.accumulators(step) + 64 + (problem.options.bias ? step / 2 : 0);
    const int resident = resident_blocks(target, threads, registers, shared_bytes);
    if (resident == 0) return std::nullopt;

    const double tiles = typical_mask_rounds * problem.kind.swept_tiles(step);
    const double steps = 1.0 * tile_size * tile_size / (own_tokens * step);
    found.cost.cycles += tiles * (slowdown * shape.product_cycles() + steps * step_cycles / resident);
    found.cost.l2_bytes += tiles * steps * 2 * shape.tile_bytes(step);
    found.cost.idle_cycles += 3000.0 * typical_mask_rounds;
    found.sweeps.push_back({.shape = shape,
                            .function = shape.is_forward ? "masks::multistage_forward" : "masks::multistage_backward",
                            .header = "masks/multistage.cuh",
                            .step = step,
                            .own_tokens = own_tokens,
                            .threads = threads,
                            .resident = resident,
                            .shared_bytes = shared_bytes});
  }
  return found;
}

}  // namespace

MaskFamily mask_mma_family() { return {"mask_mma", axes, design}; }

}  // namespace nmgen
