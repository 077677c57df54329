// The forward pass on the tensor cores, for graphs whose neighbouring rows share their columns.
#include <algorithm>

#include "generator/attention/family.hpp"
#include "generator/target.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using kernels::Tile;
using kernels::window_rows;

/// `half_waves` and `uncut` say how finely windows are cut.
std::vector<Axis> axes(const AttentionProblem& problem, const Target& /*target*/) {
  if (problem.graph.reuse == 0 || !can_use_windows(problem.options, problem.pass)) return {};
  return {{"step", {32, 64}}, {"stages", {2, 3}}, {"half_waves", {2, 4}}, {"uncut", {2, 8}}};
}

std::optional<AttentionDesign> design(const AttentionProblem& problem, const Target& target, const Tiling& tiling) {
  const int step = tiling["step"];
  const int stages = tiling["stages"];
  const int padded_d = static_cast<int>(round_up(problem.options.head_dim, 16));
  constexpr int threads = window_rows / 16 * kernels::warp_size;
  const int shared_bytes = stages * step * (2 * (2 * padded_d + 16) + window_rows / 8);
  const int registers = 64 + padded_d * 9 / 16 + step / 2;  // Fitted to what the compiler takes.
  const int resident = std::min(resident_blocks(target, threads, registers, shared_bytes), 6);
  if (resident == 0) return std::nullopt;

  // Partial sums cost as much traffic as two tiles, so only a graph too small to fill the GPU is cut finer.
  const double tiles = problem.graph.typical_edges() / (1.2 * problem.graph.reuse * Tile::width);
  const double busiest_tiles = tiles * problem.options.heads / target.multiprocessors;
  if (tiling["uncut"] < 8 && busiest_tiles > 96) return std::nullopt;

  const double tile_bytes = Tile::width * 2 * 2 * padded_d;
  const double tile_cycles = 500 + 9.5 * padded_d + 100.0 * Tile::width / step;
  const auto pieces =
      static_cast<int>(ceil_div(tiling["half_waves"] * resident * target.multiprocessors, 2 * problem.options.heads));
  return AttentionDesign{.sweeps = {{.function = "windows_forward",
                                     .index = {IndexRequest::Over::windows, pieces, tiling["uncut"]},
                                     .constants = {{"step", step}, {"stages", stages}, {"shared_bytes", shared_bytes}},
                                     .threads = threads,
                                     .piece_threads = threads,
                                     .shared_bytes = shared_bytes,
                                     .resident = resident}},
                         .cost = {.l2_bytes = 2 * busiest_tiles * tile_bytes,
                                  .cycles = busiest_tiles * tile_cycles,
                                  .round_trips = busiest_tiles * Tile::width / step / (resident * (stages - 1)),
                                  .idle_cycles = 8000.0 + 500 * tiling["uncut"] + 100 * tiling["half_waves"]}};
}

}  // namespace

AttentionFamily windows_family() { return {"windows", axes, design}; }

}  // namespace nmgen
