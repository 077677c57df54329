// Larger batches, on the tensor cores of sm_80 and later.
#include <algorithm>

#include "generator/linear/family.hpp"
#include "generator/target.hpp"

namespace nmgen {
namespace {

std::vector<Axis> axes(const LinearProblem& problem, const Target& target) {
  if (!suits_mma(problem, target) || problem.batch < 32) return {};
  if (problem.tensor_step().band_rows > 0) {
    // A tile has few rows, so it takes many tokens to pay for reading them.
    return {{"row_tile", {16, 32, 64, 128}},
            {"token_tile", {32, 64, 128, 256}},
            {"row_warps", {1, 2}},
            {"token_warps", {2, 4, 8}},
            {"stages", {2, 3, 4}}};
  }
  return {{"row_tile", {32, 64, 128, 256}},
          {"token_tile", {32, 64, 128}},
          {"row_warps", {2, 4}},
          {"token_warps", {1, 2}},
          {"stages", {3, 4, 8}}};
}

/// Where dense fp8 is multiplied as fp16, the compiler holds a step's operands in both forms.
int widened_registers(const LinearProblem& problem, const Target& target) {
  const bool widens = problem.weight.quant.activations == numbers::fp8 && target.emulates_fp8_mma();
  return widens && problem.layout->held_pattern() != two_of_four ? 72 : 0;
}

std::optional<Design> design(const LinearProblem& problem, const Target& target, const Tiling& tiling) {
  const TensorStep& step = problem.tensor_step();
  const int rows = tiling["row_tile"];
  const int tokens = tiling["token_tile"];
  const int row_warps = tiling["row_warps"];
  const int token_warps = tiling["token_warps"];
  const int stages = tiling["stages"];
  const int threads = row_warps * token_warps * kernels::warp_size;
  const int warp_strips = rows / TensorStep::rows / row_warps;
  if (warp_strips == 0 || threads < 128 || tokens > problem.batch) return std::nullopt;
  if (!step.shares_x(rows) || tokens < 16 * token_warps) return std::nullopt;

  const int weight_bytes = rows / TensorStep::rows * step.read_atom_bytes();
  const int x_bytes = step.x_bytes(tokens);
  const int shared_bytes = stages * (rows / TensorStep::rows * step.atom_bytes + x_bytes);
  const int registers = warp_strips * (tokens / token_warps / 2 + step.atom_registers + step.expanded_registers) +
                        (step.is_ragged() ? 80 : 48) + widened_registers(problem, target);
  const int resident = resident_blocks(target, threads, registers, shared_bytes);
  if (resident == 0) return std::nullopt;

  const int64_t row_tiles = ceil_div(problem.weight.n, rows);
  const int64_t blocks = row_tiles * ceil_div(problem.batch, tokens);
  const auto steps = static_cast<double>(ceil_div(blocks, target.multiprocessors) * step.steps);
  const auto waves = static_cast<double>(ceil_div(blocks, resident * target.multiprocessors));
  const double product_cycles =
      2.0 * rows * tokens * step.products / 128 + threads / 128.0 * warp_strips * step.expansion_instructions;
  const double shared_cycles = ((1 + token_warps) * weight_bytes + (1 + row_warps) * x_bytes) / 128.0;
  return Design{.constants = {{"row_tile", rows},
                              {"token_tile", tokens},
                              {"row_warps", row_warps},
                              {"token_warps", token_warps},
                              {"stages", stages}},
                .threads = threads,
                .shared_bytes = shared_bytes,
                .cost = {.l2_bytes = 2 * steps * (weight_bytes + x_bytes),
                         .cycles = steps * (std::max(product_cycles, shared_cycles) + 150 + 100 * 256.0 / threads),
                         .round_trips = 1.4 * waves * step.steps / (stages - 1),
                         .idle_cycles = 500 + waves * rows * tokens / 7},
                .launch = launch_per_token_tile(row_tiles, tokens)};
}

}  // namespace

LinearFamily multistage_family() { return {"multistage", Access::tensor, axes, design}; }

}  // namespace nmgen
