// Takes every problem, so that the fast families may refuse what they like.
#include <algorithm>

#include "generator/linear/family.hpp"

namespace nmgen {
namespace {

std::vector<Axis> axes(const LinearProblem& /*problem*/, const Target& /*target*/) { return {{"warps", {4, 16}}}; }

std::optional<Design> design(const LinearProblem& problem, const Target& target, const Tiling& tiling) {
  constexpr int step_columns = 16;
  const int tokens = std::min(problem.batch, 16);
  return SlicedTile{.row_tile = kernels::warp_size,
                    .token_tile = tokens,
                    .warps = tiling["warps"],
                    .split = 1,
                    .depth = 1,
                    .steps = static_cast<int>(ceil_div(problem.weight.k, step_columns)),
                    .registers = tokens,
                    .step_cycles = step_columns * (20.0 + tokens),
                    .step_terms = step_columns}
      .design(problem, target);
}

}  // namespace

LinearFamily plain_family() { return {"plain", Access::scalar, axes, design}; }

}  // namespace nmgen
