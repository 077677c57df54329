// Larger batches of weights in atoms, on the tensor cores of sm_80 and later.
#include <algorithm>

#include "generator/linear/expansion_cost.hpp"
#include "generator/linear/family.hpp"
#include "generator/linear/weight_layout.hpp"
#include "generator/occupancy.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;

std::vector<Axis> axes(const LinearProblem& problem, const Target& target) {
  if (!suits_mma(problem.weight, target) || problem.batch < 32) return {};
  return {{"row_tile", {32, 64, 128, 256}},
          {"token_tile", {32, 64, 128}},
          {"row_warps", {2, 4}},
          {"token_warps", {1, 2}},
          {"stages", {3, 4, 8}}};
}

std::optional<Design> design(const LinearProblem& problem, const Target& target, const Tiling& tiling) {
  const AtomLayout layout = atom_layout(problem.weight);
  const int rows = tiling["row_tile"];
  const int tokens = tiling["token_tile"];
  const int row_warps = tiling["row_warps"];
  const int token_warps = tiling["token_warps"];
  const int stages = tiling["stages"];
  const int threads = row_warps * token_warps * kernels::warp_size;
  const int warp_strips = rows / AtomLayout::rows / row_warps;
  if (warp_strips == 0 || threads < 128 || tokens > problem.batch) return std::nullopt;

  const int weight_bytes = rows / AtomLayout::rows * layout.atom_bytes();
  const int x_bytes = tokens * layout.x_tiles() * AtomLayout::x_tile_bytes;
  const int shared_bytes = stages * (weight_bytes + x_bytes);
  const int registers =
      warp_strips * (tokens / token_warps / 2 + atom_registers(layout) + expanded_registers(layout)) + 48;
  const int resident = resident_blocks(target, threads, registers, shared_bytes);
  if (resident == 0) return std::nullopt;

  const int64_t row_tiles = ceil_div(problem.weight.n, rows);
  const int64_t blocks = row_tiles * ceil_div(problem.batch, tokens);
  const auto steps = static_cast<double>(ceil_div(blocks, target.multiprocessors) * layout.steps());
  const auto waves = static_cast<double>(ceil_div(blocks, resident * target.multiprocessors));
  const double product_cycles =
      2.0 * rows * tokens * layout.fragments() / 128 + threads / 128.0 * warp_strips * expansion_instructions(layout);
  const double shared_cycles = ((1 + token_warps) * weight_bytes + (1 + row_warps) * x_bytes) / 128.0;
  return Design{.constants = {{"row_tile", rows},
                              {"token_tile", tokens},
                              {"row_warps", row_warps},
                              {"token_warps", token_warps},
                              {"stages", stages}},
                .threads = threads,
                .shared_bytes = shared_bytes,
                .cost = {.l2_bytes = steps * (weight_bytes + x_bytes),
                         .cycles = steps * (std::max(product_cycles, shared_cycles) + 150 + 100 * 256.0 / threads),
                         .round_trips = waves * layout.steps() / (stages - 1),
                         .idle_cycles = waves * rows * tokens / 16},
                .launch = [row_tiles, tokens](const kernels::LinearArguments& arguments, const Launcher& launcher) {
                  launcher.launch(row_tiles * ceil_div(arguments.m, tokens), arguments);
                }};
}

}  // namespace

LinearFamily multistage_family() { return {"multistage", axes, design, /*needs_aligned_x=*/true}; }

}  // namespace nmgen
