// Small batches of patterns with wide grains, on the CUDA cores. Unlike `gather`, it takes a group of any width.
#include <algorithm>
#include <numeric>

#include "generator/linear/family.hpp"
#include "layouts/records.hpp"

namespace nmgen {
namespace {

using kernels::RecordLayout;
using kernels::warp_size;

std::vector<Axis> axes(const LinearProblem& problem, const Target& target) {
  const WeightInfo& weight = problem.weight;
  if (weight.pattern.grain_columns <= 2 || problem.batch > 64) return {};
  std::vector<int> token_tiles = {1, 2, 4, 8, 16};
  std::erase_if(token_tiles,
                [&](int tokens) { return tokens > problem.batch || 4 * tokens < std::min(problem.batch, 16); });
  return {{"token_tile", token_tiles},
          {"warps", {4, 8, 16, 32}},
          {"step_values", {8, 16, 32}},
          {"depth", {1, 2}},
          split_axis(target)};
}

std::optional<Design> design(const LinearProblem& problem, const Target& target, const Tiling& tiling) {
  constexpr int most_products = 256;  // In flight. The mainloop is written out several times.
  const RecordLayout layout = problem.records();
  const int tokens = tiling["token_tile"];
  const int limit = tiling["step_values"];
  const int width = std::min(layout.grain_columns, limit);
  const int grains = std::min(layout.keep, limit / width);
  const int values = grains * width;
  if ((2 * values <= limit && limit > 8) || tiling["depth"] * values * tokens > most_products) return std::nullopt;

  const int x_size = size_of(problem.weight.dtype);
  const int whole_columns = std::gcd(width, layout.grain_columns);
  const int load_values = values_per_load(layout, std::gcd(grains, layout.keep) * whole_columns);
  const int run_values = std::gcd(std::gcd(whole_columns, layout.k), 16 / x_size);
  const int64_t group_steps = ceil_div(layout.keep, grains) * ceil_div(layout.grain_columns, width);
  const int registers = part_registers(layout, values, load_values, 1);

  // L1 takes a cycle for each word that a warp's lanes get, and for each line that they touch.
  const int bands = std::min(warp_size / std::gcd(problem.weight.pattern.grain_rows, warp_size), layout.group);
  const double x_loads = 1.0 * tokens * values / run_values;
  const double l1_cycles = x_loads * std::max(run_values * x_size / 4.0, bands / 2.0);
  const double instructions = (layout.masked ? 70 : 40) + 6 * grains +
                              (problem.weight.quant.is_none() ? 1 : 8) * values + 2 * x_loads +
                              4.0 * tokens * values / x_size;
  return SlicedTile{.row_tile = warp_size,
                    .token_tile = tokens,
                    .warps = tiling["warps"],
                    .split = tiling["split"],
                    .depth = tiling["depth"],
                    .steps = static_cast<int>(ceil_div(layout.k, layout.group * layout.grain_columns) * group_steps),
                    .registers = tiling["depth"] * registers + values + 3 * tokens,
                    .step_bytes = 4.0 * warp_size * registers + tokens * values * x_size * std::min(bands, 4),
                    .step_cycles = std::max(l1_cycles, instructions / 3),
                    .step_terms = values}
      .design(
          problem, target,
          {{"step_grains", grains}, {"step_width", width}, {"load_values", load_values}, {"run_values", run_values}});
}

}  // namespace

LinearFamily grains_family() { return {"grains", Access::gather, axes, design}; }

}  // namespace nmgen
