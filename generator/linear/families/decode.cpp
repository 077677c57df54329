// Small batches of weights in atoms, on the tensor cores.
#include <algorithm>

#include "generator/linear/expansion_cost.hpp"
#include "generator/linear/sliced_tile.hpp"
#include "generator/linear/weight_layout.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;

std::vector<Axis> axes(const LinearProblem& problem, const Target& target) {
  if (!suits_mma(problem.weight, target) || problem.batch > 64) return {};
  std::vector<int> row_tiles = {16, 32, 48, 64};
  if (problem.weight.value_bits() == 4) row_tiles.insert(row_tiles.end(), {96, 128});  // Or x would outweigh them.
  return {{"row_tile", row_tiles}, {"warps", {2, 4, 8, 16, 32}}, {"depth", {1, 2, 3, 4}}, split_axis(target)};
}

std::optional<Design> design(const LinearProblem& problem, const Target& target, const Tiling& tiling) {
  const AtomLayout layout = atom_layout(problem.weight);
  const int tokens = std::min(problem.batch, 32);
  const int token_groups = static_cast<int>(ceil_div(tokens, 8));
  const int strips = tiling["row_tile"] / AtomLayout::rows;
  const int depth = tiling["depth"];
  const int x_bytes = tokens * layout.x_tiles() * AtomLayout::x_tile_bytes;
  const int step_bytes = strips * layout.atom_bytes() + x_bytes;
  const int address_registers = 2 * depth * step_bytes / 512;  // The compiler keeps them for each copy of the loop.
  return SlicedTile{.row_tile = tiling["row_tile"],
                    .token_tile = tokens,
                    .warps = tiling["warps"],
                    .split = tiling["split"],
                    .depth = depth,
                    .steps = layout.steps(),
                    .scratch_bytes = depth * step_bytes,
                    .registers = strips * (atom_registers(layout) + expanded_registers(layout) / 2 + 4 * token_groups) +
                                 address_registers,
                    .step_bytes = 1.0 * step_bytes,
                    .step_cycles = step_bytes / 64.0 + strips * (4.0 * token_groups * layout.fragments() +
                                                                 expansion_instructions(layout) / 3)}
      .design(problem, target);
}

}  // namespace

LinearFamily decode_family() { return {"decode", axes, design, /*needs_aligned_x=*/true}; }

}  // namespace nmgen
