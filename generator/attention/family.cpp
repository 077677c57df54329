#include "generator/attention/family.hpp"

#include <algorithm>
#include <array>

#include "formats/numbers/number_format.hpp"
#include "generator/compiler/compiler.hpp"
#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using Arguments = kernels::AttentionArguments;
using Over = IndexRequest::Over;

constexpr int workspace_alignment = 16;
constexpr int merge_threads = 128;
constexpr int att_threads = 256;
constexpr int projection_threads = 128;
constexpr int projection_warps = 4096;  ///< Enough to fill a GPU. Each has its own part of a tile of the gradient.

/// A sweep whose teams are single lanes.
Sweep lane_sweep(std::string_view function, const IndexRequest& rows) {
  return {.function = function,
          .index = rows,
          .constants = {{"lanes", 1}, {"vector", 1}, {"batch", 4}},
          .threads = 128,
          .piece_threads = 1};
}

/// What one sweep reads and writes.
struct SweepShape {
  SweepShape(const Sweep& sweep, const AttentionProblem& problem)
      : request(sweep.index),
        options(problem.options),
        is_forward(problem.pass == Pass::forward),
        piece_rows(request.over == Over::windows ? kernels::window_rows : 1),
        sums(request.over == Over::columns && options.score == Score::dot ? 2 : 1),
        att_parts(request.over == Over::rows && !is_forward ? nmgen::att_parts(options.score) : 0),
        teams(sweep.threads / sweep.piece_threads),
        octets(options.edge_dim > 0 ? options.heads * ceil_div(options.head_dim, 8) : 0) {}

  /// Of a sweep that goes with this one, and has one float for each head of a row.
  SweepShape of_weights() const {
    SweepShape shape = *this;
    shape.is_of_weights = true;
    shape.options = {.heads = options.heads,
                     .head_dim = 1,
                     .dropout = options.dropout,
                     .self_loops = options.self_loops,
                     .weights = true};
    shape.att_parts = 0;
    return shape;
  }

  SweepShape of_edge_ends() const {
    SweepShape shape = of_weights();
    shape.options = {.head_dim = 1, .self_loops = options.self_loops};
    return shape;
  }

  /// Of the kernels that follow this sweep to sum the gradient of the projection.
  SweepShape of_projection() const {
    SweepShape shape = *this;
    shape.is_of_projection = true;
    shape.att_parts = options.edge_dim;
    shape.teams = options.heads;
    return shape;
  }

  IndexRequest request;
  AttentionOptions options;
  bool is_forward;
  bool is_of_weights = false;
  bool is_of_projection = false;
  int piece_rows;
  int sums;
  int att_parts;   ///< Whose gradient it forms.
  int teams;       ///< In a block.
  int64_t octets;  ///< Of a projected key.

  /// In the workspace, which begins with the edges' ends.
  struct Offsets {
    size_t edge_scores;
    size_t positive_inputs;
    size_t edge_factors;
    size_t weight_sums;  ///< Up to here they pass from one shape's kernels to another's, so their sizes must not vary.
    size_t sums;
    size_t totals;
    size_t att;
    size_t end;
  };

  int64_t width() const { return int64_t{options.heads} * options.head_dim; }
  bool has_projection_gradients() const { return att_parts > 0 && options.edge_dim > 0; }
  int64_t projection_tiles() const { return ceil_div(options.edge_dim, kernels::warp_size) * ceil_div(octets, 4); }

  int64_t att_blocks(const AttentionLaunch& call, const kernels::GraphIndex& index) const {
    if (!is_of_projection) return ceil_div(int64_t{index.piece_count} * options.heads, teams);
    return std::min(ceil_div(int64_t{call.operands.loops.end()}, 4 * kernels::warp_size),
                    ceil_div(int64_t{projection_warps}, projection_tiles()));
  }

  Offsets offsets(const AttentionLaunch& call, const kernels::GraphIndex& index) const {
    size_t end = 0;
    const auto after = [&](bool is_needed, int64_t count, int64_t size) {
      return end += is_needed ? round_up(count * size, workspace_alignment) : 0;
    };
    const int64_t heads = options.heads;
    const int64_t edges = call.operands.loops.end();
    const int64_t partials = int64_t{index.slots} * piece_rows * heads;
    const int64_t block_heads = att_blocks(call, index) * std::min<int64_t>(heads, teams);
    return {after(octets > 0, edges, sizeof(kernels::EdgeEnds)),
            after(octets > 0, edges * heads, sizeof(float)),
            after(true, edges, octets),
            after(!is_forward, edges * heads, sizeof(kernels::EdgeFactors)),
            after(!is_forward && options.weights, index.rows * heads, sizeof(float)),
            after(true, partials * sums * options.head_dim, sizeof(float)),
            after(is_forward, partials, sizeof(kernels::SoftmaxTotals)),
            after(true, block_heads * att_parts * options.head_dim, sizeof(float))};
  }

  Arguments arguments(const Call& any_call) const {
    const auto& call = static_cast<const AttentionLaunch&>(any_call);
    const kernels::GraphIndex& index = call.graph->index(request, call.stream);
    const Offsets at = offsets(call, index);
    std::byte* workspace = call.workspace.data();
    if (call.workspace.size() < at.end || reinterpret_cast<uintptr_t>(workspace) % workspace_alignment != 0) {
      fail("the workspace has {} bytes, but must have what `prepare` returns, here at least {}, aligned to {}",
           call.workspace.size(), at.end, workspace_alignment);
    }
    const auto floats = [&](size_t offset) { return reinterpret_cast<float*>(workspace + offset); };
    void* row_result = is_of_weights ? floats(at.weight_sums) : call.row_result;
    IndexRequest rows = request;
    rows.over = Over::rows;
    kernels::AttentionOperands operands = call.operands;
    if (is_of_projection) operands.att_gradient += width();
    return {.operands = operands,
            .index = index,
            .results = {request.over == Over::columns ? call.key_gradient : row_result, call.value_gradient},
            .partial_sums = floats(at.sums),
            .partial_totals = reinterpret_cast<kernels::SoftmaxTotals*>(workspace + at.totals),
            .edge_factors = reinterpret_cast<kernels::EdgeFactors*>(workspace + at.edge_factors),
            .weight_sums = floats(at.weight_sums),
            .partial_att = floats(at.att),
            .att_blocks = att_blocks(call, index),
            .row_edge_ids = columns_read_edge_key() ? call.graph->index(rows, call.stream).edge_ids : nullptr,
            .edge_ends = reinterpret_cast<kernels::EdgeEnds*>(workspace),
            .edge_scores = floats(at.edge_scores),
            .positive_inputs = reinterpret_cast<kernels::u8*>(workspace + at.positive_inputs)};
  }

  bool has_stored_edge_key() const { return options.edge_key && options.edge_dim == 0; }

  bool columns_read_edge_key() const {
    return request.over == Over::columns && options.score == Score::gatv2 && has_stored_edge_key();
  }
};

Instantiation instantiate(std::string_view function, const SweepShape& shape, int threads, const Constants& own) {
  const AttentionOptions& options = shape.options;
  Constants constants = {{"heads", options.heads},
                         {"d", options.head_dim},
                         {"piece_rows", shape.piece_rows},
                         {"sums", shape.sums},
                         {"edge_dim", options.edge_dim}};
  if (shape.att_parts > 0) constants.insert(constants.end(), {{"att_parts", shape.att_parts}, {"teams", shape.teams}});
  constants.insert(constants.end(), own.begin(), own.end());
  return {.name = fmt::format("nmgen_{}_{}x{}", function, options.heads, options.head_dim),
          .function = function,
          .arguments = "AttentionArguments",
          .includes = {fmt::format("attention/{}.cuh", function.substr(0, function.find('_')))},
          .threads = threads,
          .constants = std::move(constants),
          .members = {fmt::format("using Value = {};", name_of(options.dtype))}};
}

Instantiation instantiate(const Sweep& sweep, const SweepShape& shape) {
  const AttentionOptions& options = shape.options;
  Instantiation code = instantiate(sweep.function, shape, sweep.threads, sweep.constants);
  code.resident = sweep.resident;
  if (sweep.index.over == Over::windows) return code;
  code.members.push_back(fmt::format("static constexpr Scoring scoring = Scoring::{};", name_of(options.score)));
  const bool edge_key = sweep.index.over == Over::rows ? shape.has_stored_edge_key() : shape.columns_read_edge_key();
  code.members.push_back(
      fmt::format("static constexpr bool self_loops = {}, edge_key = {};", options.self_loops, edge_key));
  if (sweep.index.over == Over::columns) return code;
  code.members.push_back(fmt::format("static constexpr bool bias = {}, edge_value = {}, dropout = {}, weights = {};",
                                     options.bias, options.edge_value, options.dropout, options.weights));
  code.members.push_back(fmt::format("using Bias = {};", name_of(bias_dtype(options))));
  return code;
}

/// A step that launches `threads_for(arguments)` threads.
template <class Threads>
Step step_over(const SweepShape& shape, Kernel kernel, Threads threads_for) {
  const int block_threads = kernel.threads;
  return {std::move(kernel), [=](const Call& call, const Launcher& launcher) {
            const Arguments arguments = shape.arguments(call);
            launcher.launch(ceil_div(threads_for(arguments), block_threads), arguments);
          }};
}

Step sweep_step(const Sweep& sweep, const SweepShape& shape, bool pdl) {
  const int64_t piece_threads = int64_t{shape.options.heads} * sweep.piece_threads;
  const int att_bytes = shape.teams * shape.att_parts * shape.options.head_dim * size_of(DType::fp32);
  return step_over(shape, instantiate(sweep, shape).kernel(sweep.shared_bytes + att_bytes, 1, pdl),
                   [=](const Arguments& arguments) { return arguments.index.piece_count * piece_threads; });
}

/// The floats that one load takes from partial sums.
int float_vector(const SweepShape& shape) { return std::min(feature_vector(shape.options), 4); }

Step merge_step(const SweepShape& shape, bool pdl) {
  const int vector = float_vector(shape);
  const Instantiation code =
      instantiate("merge", shape, merge_threads, {{"vector", vector}, {"is_forward", shape.is_forward ? 1 : 0}});
  const int64_t row_threads =
      int64_t{shape.piece_rows} * shape.options.heads * shape.sums * shape.options.head_dim / vector;
  return step_over(shape, code.kernel(0, 1, pdl), [=](const Arguments& arguments) {
    const int64_t sums = arguments.index.split_count * row_threads;
    return sums * kernels::merging_ways(sums);
  });
}

Step att_step(const SweepShape& shape, bool pdl) {
  const int vector = float_vector(shape);
  const Instantiation code = instantiate("att_gradient", shape, att_threads, {{"vector", vector}});
  const int64_t blocks = shape.att_parts * shape.width() / vector;
  return step_over(shape, code.kernel(att_threads / kernels::warp_size * vector * size_of(DType::fp32), 1, pdl),
                   [=](const Arguments& /*arguments*/) { return blocks * att_threads; });
}

Kernel projection_kernel(std::string_view function, SweepShape shape, bool pdl) {
  shape.att_parts = 0;  // So that both passes share the kernel that scores.
  return instantiate(function, shape, projection_threads, {}).kernel(0, 1, pdl);
}

void add_projected_scores(std::vector<Step>& steps, const SweepShape& shape, bool pdl) {
  steps.push_back(sweep_step(lane_sweep("projection_edge_ends", shape.request), shape.of_edge_ends(), pdl));
  steps.push_back(step_over(shape, projection_kernel("projection_scores", shape, pdl),
                            [](const Arguments& arguments) { return int64_t{arguments.operands.loops.end()}; }));
}

void add_projection_gradients(std::vector<Step>& steps, const SweepShape& shape, bool pdl) {
  steps.push_back(
      step_over(shape, projection_kernel("projection_edge_gradients", shape, pdl), [](const Arguments& arguments) {
        return arguments.operands.edge_key_gradient == nullptr ? 0 : int64_t{arguments.operands.loops.end()};
      }));
  const int64_t part_threads = shape.projection_tiles() * kernels::warp_size;
  steps.push_back(step_over(shape.of_projection(), projection_kernel("projection_att_gradient", shape, pdl),
                            [=](const Arguments& arguments) { return arguments.att_blocks * part_threads; }));
  steps.push_back(att_step(shape.of_projection(), pdl));
  steps.push_back(step_over(shape, projection_kernel("projection_finish_att", shape, pdl),
                            [width = shape.width()](const Arguments& /*arguments*/) { return width; }));
}

std::vector<Step> steps_of(std::span<const Sweep> sweeps, const AttentionProblem& problem, bool pdl) {
  std::vector<Step> steps;
  for (const Sweep& sweep : sweeps) {
    const SweepShape shape(sweep, problem);
    const bool has_weights = problem.options.weights && sweep.index.over == Over::rows;
    const Sweep of_weights = lane_sweep(shape.is_forward ? "weights_from_scores" : "weights_row_sums", sweep.index);
    if (has_weights && !shape.is_forward) {
      steps.push_back(sweep_step(of_weights, shape.of_weights(), pdl));
      steps.push_back(merge_step(shape.of_weights(), pdl));
    }
    if (shape.octets > 0 && sweep.index.over == Over::rows) add_projected_scores(steps, shape, pdl);
    steps.push_back(sweep_step(sweep, shape, pdl));
    steps.push_back(merge_step(shape, pdl));
    if (shape.att_parts > 0) steps.push_back(att_step(shape, pdl));
    if (shape.has_projection_gradients()) add_projection_gradients(steps, shape, pdl);
    if (has_weights && shape.is_forward) steps.push_back(sweep_step(of_weights, shape.of_weights(), pdl));
  }
  return steps;
}

}  // namespace

AttentionFamily csr_family();
AttentionFamily windows_family();

std::span<const AttentionFamily> attention_families() {
  static const std::array families{csr_family(), windows_family()};
  return families;
}

Recipe recipe_of(std::span<const Sweep> sweeps, const AttentionProblem& problem, const Target& target) {
  Recipe recipe;
  recipe.steps = steps_of(sweeps, problem, target.has_pdl());

  // Winners are shared between the variants of a problem, so the fingerprint is that of the plainest.
  const AttentionOptions& options = problem.options;
  const AttentionProblem plainest(
      {.heads = options.heads, .head_dim = options.head_dim, .dtype = options.dtype, .score = options.score},
      problem.pass, problem.graph);
  std::string sources;
  for (const Step& step : steps_of(sweeps, plainest, target.has_pdl())) sources += step.kernel.source;
  recipe.fingerprint = source_hash(sources);

  std::vector<SweepShape> shapes;
  for (const Sweep& sweep : sweeps) {
    const SweepShape shape(sweep, problem);
    shapes.push_back(shape);
    if (shape.has_projection_gradients()) shapes.push_back(shape.of_projection());
  }
  recipe.prepare = [shapes](const Call& any_call) {
    const auto& call = static_cast<const AttentionLaunch&>(any_call);
    size_t bytes = 0;
    for (const SweepShape& shape : shapes) {
      bytes = std::max(bytes, shape.offsets(call, call.graph->index(shape.request, call.stream)).end);
    }
    return bytes;
  };
  return recipe;
}

}  // namespace nmgen
