#include "generator/linear/gradient.hpp"

#include <fmt/core.h>

#include "generator/compiler/compiler.hpp"
#include "generator/linear/tensor_maps.hpp"

namespace nmgen {
namespace {

using kernels::gradient_slice;
using kernels::gradient_step;
using kernels::GradientArguments;
using kernels::scattered_columns;

/// What the families have in common: a tile of dx, and what a step of dy brings and costs.
struct GradientTile {
  GradientTile(const GradientProblem& problem, int transposed_columns, int tile_tokens)
      : tokens(tile_tokens),
        k(problem.weight().k),
        steps(static_cast<double>(ceil_div(problem.weight().n, gradient_step * problem.row_step()))),
        atom_bytes(gradient_slice * (scattered_columns + kernels::scattered_padding) *
                   static_cast<int>(size_of(problem.weight().dtype))) {
    const Decoder* decoder = problem.layout->decoder(Access::transposed);
    if (decoder == nullptr) return;
    scatters = false;
    columns = transposed_columns;
    strips *= problem.row_step();
    atom_columns = decoder->step.columns;
    atom_bytes = decoder->step.atom_bytes;
    slice_instructions = decoder->slice_instructions;
  }

  int tokens;
  int64_t k;
  double steps;

  bool scatters = true;  ///< Then a dense slice takes the place of an atom.
  int columns = scattered_columns;
  int strips = gradient_step / gradient_slice;
  int atom_columns = scattered_columns;
  int atom_bytes;
  int slice_instructions = 0;

  int weight_bytes() const { return columns / atom_columns * strips * atom_bytes; }
  int dy_bytes() const { return tokens * TensorStep::x_tile_bytes; }
  int stage_bytes() const { return weight_bytes() + dy_bytes(); }

  /// That a warp takes to transpose a step, or to load and scatter its slice.
  double transposing_cycles() const { return scatters ? 2000 : 200 + 12.0 * slice_instructions; }

  int64_t count(int64_t m, int column_peers = 1, int token_peers = 1) const {
    return round_up(ceil_div(k, columns), column_peers) * round_up(ceil_div(m, tokens), token_peers);
  }
};

struct GradientDesign {
  GradientTile tile;
  Constants constants;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  Cost cost;
  std::function<void(const GradientArguments&, const Launcher&)> launch = [own = tile](const GradientArguments& call,
                                                                                       const Launcher& launcher) {
    launcher.launch(own.count(call.m), call);
  };
};

struct GradientFamily {
  std::string_view name;
  std::string_view header;
  std::string_view arguments;
  std::vector<Axis> (*axes)(const GradientProblem&, const Target&);
  std::optional<GradientDesign> (*design)(const GradientProblem&, const Target&, const Tiling&);
};

bool has_16_bits(const GradientProblem& problem) { return problem.weight().dtype != DType::fp32; }

std::vector<Axis> warpgroup_axes(const GradientProblem& problem, const Target& target) {
  if (!target.has_wgmma() || !has_16_bits(problem)) return {};
  if (problem.layout->decoder(Access::transposed) == nullptr) {
    return {{"token_tile", {32, 128, 192, 256}}, {"row_peers", {1, 2}, 1}};
  }
  return {{"token_tile", {32, 64, 128, 160, 176, 192}}, {"row_peers", {1, 2}, 1}, {"token_peers", {1, 2}, 1}};
}

kernels::WarpgroupGradientArguments with_maps(const GradientArguments& call, const GradientTile& tile, int row_peers,
                                              const Launcher& launcher) {
  constexpr int value_bytes = 2;
  constexpr int word_bytes = 8;
  kernels::WarpgroupGradientArguments arguments{.dy = boxed({.data = call.dy,
                                                             .element_bytes = value_bytes,
                                                             .rows = call.m,
                                                             .columns = call.dy_columns,
                                                             .row_bytes = value_bytes * call.dy_stride,
                                                             .box_rows = tile.tokens / row_peers,
                                                             .box_columns = gradient_step,
                                                             .swizzle_bytes = TensorStep::x_tile_bytes},
                                                            launcher),
                                                .call = call};
  if (tile.scatters) return arguments;
  const int64_t strip_bytes = ceil_div(tile.k, tile.atom_columns) * tile.atom_bytes;
  arguments.weights = map_of({.data = call.weights + call.first_row / TensorStep::rows * strip_bytes,
                              .element_bytes = word_bytes,
                              .rows = ceil_div(call.end_row - call.first_row, TensorStep::rows),
                              .columns = strip_bytes / word_bytes,
                              .row_bytes = strip_bytes,
                              .box_rows = tile.strips,
                              .box_columns = tile.atom_bytes / word_bytes},
                             launcher);
  return arguments;
}

std::optional<GradientDesign> warpgroup_design(const GradientProblem& problem, const Target& target,
                                               const Tiling& tiling) {
  constexpr int barrier_bytes = 32;
  const GradientTile tile(problem, 256, tiling["token_tile"]);
  const int row_peers = tiling["row_peers"];
  const int token_peers = tile.scatters ? 1 : tiling["token_peers"];
  const int cluster = row_peers * token_peers;
  if (cluster > 2 || (cluster > 1 && tile.tokens < 128)) return std::nullopt;
  if (tile.tokens > 160 && tile.slice_instructions > 120) return std::nullopt;  // Too few registers are left.
  // Scattered weights come through L1, which has what the stages leave.
  const int stages = std::min(target.shared_bytes() / (tile.stage_bytes() + barrier_bytes), tile.scatters ? 4 : 8);

  const int64_t wave = std::max(target.multiprocessors / cluster, 1) * cluster;
  const auto tiles = static_cast<double>(ceil_div(tile.count(problem.batch, row_peers, token_peers), wave));
  const double served_bytes = 1.0 * tile.weight_bytes() / token_peers + 1.0 * tile.dy_bytes() / row_peers;
  // Fitted to an H200 for atoms. The products hide little of the transposing, so wide tiles pay.
  const double step_cycles =
      served_bytes / 800 +
      (tile.scatters ? 800 + 2.5 * tile.tokens : 330 + 5.3 * tile.tokens + 8.0 * tile.slice_instructions);
  return GradientDesign{.tile = tile,
                        .constants = {{"warp_tokens", tile.tokens * tile.columns / 256},
                                      {"row_peers", row_peers},
                                      {"token_peers", token_peers},
                                      {"stages", stages}},
                        .threads = (tile.scatters ? 4 : 3) * 128,
                        .shared_bytes = stages * (tile.stage_bytes() + barrier_bytes),
                        .cluster = cluster,
                        .cost = {.l2_bytes = tiles * tile.steps * served_bytes,
                                 .cycles = tiles * tile.steps * step_cycles,
                                 .round_trips = tiles * tile.steps / (stages - 1),
                                 .idle_cycles = 1000 + tiles * 12 * tile.tokens + (cluster > 1 ? 900 : 0)},
                        .launch = [=](const GradientArguments& call, const Launcher& launcher) {
                          launcher.launch(std::min(tile.count(call.m, row_peers, token_peers), wave),
                                          with_maps(call, tile, row_peers, launcher));
                        }};
}

std::vector<Axis> multistage_axes(const GradientProblem& problem, const Target& /*target*/) {
  if (!has_16_bits(problem)) return {};
  return {{"token_tile", {16, 64, 128}}};
}

/// `step_cycles` are those of a multiprocessor, if `resident` blocks keep it busy.
Cost cost_in_waves(const GradientTile& tile, int64_t m, const Target& target, int resident, double step_cycles) {
  const auto tiles = static_cast<double>(ceil_div(tile.count(m), target.multiprocessors));
  const auto waves = static_cast<double>(ceil_div(tile.count(m), std::max(resident, 1) * target.multiprocessors));
  return {.l2_bytes = tiles * tile.steps * tile.stage_bytes(),
          .cycles = tile.steps * (tiles * step_cycles + waves * tile.transposing_cycles()),
          .idle_cycles = 1000 + waves * 12 * tile.tokens};
}

std::optional<GradientDesign> multistage_design(const GradientProblem& problem, const Target& target,
                                                const Tiling& tiling) {
  const GradientTile tile(problem, 128, tiling["token_tile"]);
  const int stages = std::min(target.shared_bytes() / tile.stage_bytes(), tile.scatters ? 2 : 3);
  const int shared_bytes = stages * tile.stage_bytes();
  const int resident = resident_blocks(target, tile.columns, tile.tokens + 80, shared_bytes);
  return GradientDesign{
      .tile = tile,
      .constants = {{"warp_tokens", tile.tokens}, {"stages", stages}},
      .threads = tile.columns,
      .shared_bytes = shared_bytes,
      .cost = cost_in_waves(tile, problem.batch, target, resident, 7.0 * tile.tokens + tile.transposing_cycles() / 2)};
}

std::vector<Axis> plain_axes(const GradientProblem& problem, const Target& /*target*/) {
  if (has_16_bits(problem)) return {};
  return {{"token_tile", {8, 64}}};
}

std::optional<GradientDesign> plain_design(const GradientProblem& problem, const Target& target, const Tiling& tiling) {
  const GradientTile tile(problem, 128, tiling["token_tile"]);
  const int shared_bytes = tile.weight_bytes() + tile.tokens * (gradient_step + 4) * static_cast<int>(sizeof(float));
  const int resident = resident_blocks(target, tile.columns, 2 * tile.tokens + 120, shared_bytes);
  return GradientDesign{.tile = tile,
                        .threads = tile.columns,
                        .shared_bytes = shared_bytes,
                        .cost = cost_in_waves(tile, problem.batch, target, resident, 75.0 * tile.tokens + 500)};
}

std::span<const GradientFamily> gradient_families() {
  static constexpr std::array<GradientFamily, 3> families{
      {{"warpgroup_gradient", "warpgroup", "WarpgroupGradientArguments", warpgroup_axes, warpgroup_design},
       {"multistage_gradient", "multistage", "GradientArguments", multistage_axes, multistage_design},
       {"plain_gradient", "plain", "GradientArguments", plain_axes, plain_design}}};
  return families;
}

auto gradient_costs(const GradientProblem& problem, const Target& target) {
  require_runs_on(target, problem.weight());
  const WeightInfo& weight = problem.weight();
  const int64_t token_bytes = (weight.n / problem.row_step() + weight.k) * size_of(weight.dtype);
  const auto memory_bytes = static_cast<double>(problem.layout->bytes() + problem.batch * token_bytes);
  return [&, memory_bytes](const GradientFamily& family, const Tiling& tiling) -> std::optional<Cost> {
    std::optional<GradientDesign> design = family.design(problem, target, tiling);
    if (!design) return std::nullopt;
    design->cost.memory_bytes = memory_bytes;
    return design->cost;
  };
}

/// The step that puts dx's columns in order, where that is faster than a product that stores each value by itself.
std::optional<Step> restoring_step(const GradientProblem& problem, const Target& target) {
  const WeightInfo& weight = problem.weight();
  const int64_t row_bytes = weight.dense_row_bytes();
  if (!problem.layout->permutes_columns() || problem.batch <= 64 || row_bytes > target.shared_bytes())
    return std::nullopt;
  Instantiation code{.name = fmt::format("nmgen_restore_order_{}", weight.k),
                     .function = "restore_order",
                     .arguments = "GradientArguments",
                     .includes = {"linear/gradient/restore_order.cuh"},
                     .threads = 256,
                     .constants = {{"k", weight.k}},
                     .members = {fmt::format("using Value = {};", name_of(weight.dtype))}};
  add_column_order(*problem.layout, code);
  return Step{code.kernel(static_cast<int>(row_bytes), 1, target.has_pdl()),
              [](const Call& call, const Launcher& launcher) {
                const GradientArguments& arguments = static_cast<const GradientLaunch&>(call).arguments;
                launcher.launch(arguments.m, arguments);
              }};
}

}  // namespace

std::vector<GradientProblem> GradientProblem::all(const WeightInfo& weight, bool gated, std::span<const int> batches) {
  std::vector<GradientProblem> problems;
  for (const int m : batches) {
    problems.emplace_back(weight, GradientRows::all, m);
    if (!gated) continue;
    problems.emplace_back(weight, GradientRows::even, m);
    problems.emplace_back(weight, GradientRows::odd, m);
  }
  return problems;
}

std::string GradientProblem::key() const {
  constexpr std::array names = {"", " rows=even", " rows=odd"};
  return "gradient " + layout->spec().key_fields(batch) + names.at(static_cast<size_t>(rows));
}

std::vector<Candidate> GradientProblem::candidates(const Target& target) const {
  return all_candidates(gradient_families(), *this, target, gradient_costs(*this, target));
}

std::optional<Candidate> GradientProblem::find(std::string_view family, std::string_view tiling,
                                               const Target& target) const {
  return find_candidate(family_named(gradient_families(), family), tiling, *this, target,
                        gradient_costs(*this, target));
}

Recipe GradientProblem::recipe(const Candidate& candidate, const Target& target) const {
  const GradientFamily& family = *family_named(gradient_families(), candidate.family);
  const GradientDesign design = family.design(*this, target, candidate.tiling).value();
  const bool scatters = design.tile.scatters;
  Instantiation code{.name = fmt::format("nmgen_{}_{}", family.name, weight().k),
                     .function = family.name,
                     .arguments = family.arguments,
                     .includes = {fmt::format("linear/gradient/{}.cuh", family.header)},
                     .threads = design.threads,
                     .constants = {{"k", weight().k},
                                   {"row_step", row_step()},
                                   {"row_parity", rows == GradientRows::odd},
                                   {"scatters", scatters},
                                   {"atom_columns", design.tile.atom_columns},
                                   {"atom_bytes", design.tile.atom_bytes},
                                   {"column_tile", design.tile.columns},
                                   {"token_tile", design.tile.tokens},
                                   {"shared_bytes", design.shared_bytes}},
                     .members = {fmt::format("using Value = {};", name_of(weight().dtype))}};
  code.constants.insert(code.constants.end(), design.constants.begin(), design.constants.end());
  add_decoder(*layout->decoder(scatters ? Access::scattered : Access::transposed), code);
  code.members.push_back(fmt::format("template <class Own> using Transposed = {}<Own>;",
                                     scatters ? "TransposedDense" : "TransposedAtoms"));
  const std::optional<Step> restoring = restoring_step(*this, target);
  add_column_order(*layout, code, !restoring);
  add_wide_rows(*layout, code);
  const auto issue = [launch = design.launch](const Call& call, const Launcher& launcher) {
    launch(static_cast<const GradientLaunch&>(call).arguments, launcher);
  };
  Recipe recipe{.steps = {{code.kernel(design.shared_bytes, design.cluster, target.has_pdl()), issue}},
                .fingerprint = source_hash(code.source())};
  if (restoring) recipe.steps.push_back(*restoring);
  return recipe;
}

}  // namespace nmgen
