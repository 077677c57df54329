// Small batches of any pattern and dtype, on the CUDA cores. It takes larger ones a tile of tokens at a time.
#include <algorithm>

#include "generator/linear/family.hpp"

namespace nmgen {
namespace {

using kernels::RecordLayout;

std::vector<Axis> axes(const LinearProblem& problem, const Target& target) {
  std::vector<int> token_tiles = {1, 2, 4, 8, 16};
  std::erase_if(token_tiles, [&](int tokens) { return tokens > problem.batch; });
  return {{"token_tile", token_tiles},
          {"rows", problem.batch < 4 ? std::vector{1} : std::vector{1, 2, 3, 4}, 1},
          {"warps", {2, 4, 8, 16, 32}},
          {"depth", {1, 2, 4}},
          split_axis(target)};
}

std::optional<Design> design(const LinearProblem& problem, const Target& target, const Tiling& tiling) {
  const RecordLayout layout = problem.records();
  const int tokens = tiling["token_tile"];
  const int rows = tiling["rows"];  // Of each lane, which share its x.
  const int x_size = size_of(problem.weight.dtype);
  const int x_loads = layout.windows() * layout.window_turns() * layout.grain_columns * tokens;

  // A multiprocessor issues four instructions a cycle, but only one shuffle.
  const int tokens_per_shuffle = std::min(tokens, 4 / x_size);
  const double shuffles = 1.0 * layout.window_turns() * tokens / tokens_per_shuffle;
  const int position_instructions = layout.masked ? 4 : tokens > 1 ? 5 : 2;
  const int code_instructions = problem.weight.quant.is_none() ? 0 : 6;
  const double instructions = position_instructions + code_instructions + shuffles + tokens * tokens_per_shuffle;
  return SlicedTile{.row_tile = rows * kernels::warp_size,
                    .token_tile = tokens,
                    .warps = tiling["warps"],
                    .split = tiling["split"],
                    .depth = tiling["depth"],
                    .steps = layout.steps(),
                    .registers = tiling["depth"] * (rows * layout.words() + x_loads) + (rows + 1) * tokens,
                    .step_bytes = 2.0 * rows * layout.chunk_bytes() + tokens * layout.columns() * x_size,
                    .step_cycles = rows * layout.values() * std::max(shuffles, instructions / 3) + 2 * x_loads,
                    .step_terms = layout.values()}
      .design(problem, target);
}

}  // namespace

LinearFamily gather_family() { return {"gather", Access::gather, axes, design}; }

}  // namespace nmgen
