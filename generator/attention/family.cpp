#include "generator/attention/family.hpp"

#include <algorithm>
#include <array>

#include "formats/numbers/number_format.hpp"
#include "generator/compiler/compiler.hpp"
#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using Over = IndexRequest::Over;

constexpr int workspace_alignment = 16;
constexpr int merge_threads = 128;

/// What one sweep reads and writes. The workspace holds the edges' factors, the partial sums, and their totals.
struct SweepShape {
  SweepShape(const IndexRequest& index, const AttentionProblem& problem)
      : request(index),
        heads(problem.options.heads),
        d(problem.options.head_dim),
        is_forward(problem.pass == Pass::forward),
        piece_rows(index.over == Over::windows ? kernels::window_rows : 1),
        sums(index.over == Over::columns ? 2 : 1) {}

  IndexRequest request;
  int heads;
  int d;
  bool is_forward;
  int piece_rows;
  int sums;

  struct Offsets {
    size_t sums;
    size_t totals;
    size_t end;
  };

  Offsets offsets(const AttentionLaunch& call, const kernels::GraphIndex& index) const {
    const auto bytes = [](int64_t count, int64_t size) -> size_t {
      return round_up(count * size, workspace_alignment);
    };
    const int64_t partials = int64_t{index.slots} * piece_rows * heads;
    const size_t at_sums = is_forward ? 0 : bytes(call.graph->edges() * heads, sizeof(kernels::EdgeFactors));
    const size_t at_totals = at_sums + bytes(partials * sums * d, sizeof(float));
    return {at_sums, at_totals, at_totals + (is_forward ? bytes(partials, sizeof(kernels::SoftmaxTotals)) : 0)};
  }

  kernels::AttentionArguments arguments(const Call& any_call) const {
    const auto& call = static_cast<const AttentionLaunch&>(any_call);
    const kernels::GraphIndex& index = call.graph->index(request, call.stream);
    const Offsets at = offsets(call, index);
    std::byte* workspace = call.workspace.data();
    if (call.workspace.size() < at.end || reinterpret_cast<uintptr_t>(workspace) % workspace_alignment != 0) {
      fail("the workspace has {} bytes, but must have what `prepare` returns, here at least {}, aligned to {}",
           call.workspace.size(), at.end, workspace_alignment);
    }
    return {.operands = call.operands,
            .index = index,
            .results = {sums == 2 ? call.key_gradient : call.row_result, call.value_gradient},
            .partial_sums = reinterpret_cast<float*>(workspace + at.sums),
            .partial_totals = reinterpret_cast<kernels::SoftmaxTotals*>(workspace + at.totals),
            .edge_factors = reinterpret_cast<kernels::EdgeFactors*>(workspace)};
  }
};

Instantiation instantiate(std::string_view function, const SweepShape& shape, DType dtype, int threads,
                          const Constants& own) {
  Constants constants = {
      {"heads", shape.heads}, {"d", shape.d}, {"piece_rows", shape.piece_rows}, {"sums", shape.sums}};
  constants.insert(constants.end(), own.begin(), own.end());
  return {.name = fmt::format("nmgen_{}_{}x{}", function, shape.heads, shape.d),
          .function = function,
          .arguments = "AttentionArguments",
          .includes = {fmt::format("attention/{}.cuh", function.substr(0, function.find('_')))},
          .threads = threads,
          .constants = std::move(constants),
          .members = {fmt::format("using Value = {};", name_of(dtype))}};
}

Instantiation instantiate(const Sweep& sweep, const SweepShape& shape, const AttentionOptions& options) {
  Instantiation code = instantiate(sweep.function, shape, options.dtype, sweep.threads, sweep.constants);
  code.resident = sweep.resident;
  if (sweep.index.over == Over::rows) {
    code.members.push_back(fmt::format("static constexpr bool bias = {}, edge_key = {}, edge_value = {}, dropout = {};",
                                       options.bias, options.edge_key, options.edge_value, options.dropout));
    code.members.push_back(fmt::format("using Bias = {};", name_of(bias_dtype(options))));
  }
  return code;
}

/// A step that launches `threads_for(index)` threads.
template <class Threads>
Step step_over(const SweepShape& shape, Kernel kernel, Threads threads_for) {
  const int block_threads = kernel.threads;
  return {std::move(kernel), [=](const Call& call, const Launcher& launcher) {
            const kernels::AttentionArguments arguments = shape.arguments(call);
            launcher.launch(ceil_div(threads_for(arguments.index), block_threads), arguments);
          }};
}

Step sweep_step(const Sweep& sweep, const SweepShape& shape, const AttentionOptions& options, bool pdl) {
  const int64_t piece_threads = int64_t{shape.heads} * sweep.piece_threads;
  return step_over(shape, instantiate(sweep, shape, options).kernel(sweep.shared_bytes, 1, pdl),
                   [=](const kernels::GraphIndex& index) { return index.piece_count * piece_threads; });
}

Step merge_step(const SweepShape& shape, const AttentionOptions& options, bool pdl) {
  const int vector = std::min(feature_vector(options), 4);
  const Instantiation code = instantiate("merge", shape, options.dtype, merge_threads,
                                         {{"vector", vector}, {"is_forward", shape.is_forward ? 1 : 0}});
  const int64_t row_threads = int64_t{shape.piece_rows} * shape.heads * shape.sums * shape.d / vector;
  return step_over(shape, code.kernel(0, 1, pdl),
                   [=](const kernels::GraphIndex& index) { return index.split_count * row_threads; });
}

}  // namespace

AttentionFamily csr_family();
AttentionFamily windows_family();

std::span<const AttentionFamily> attention_families() {
  static const std::array families{csr_family(), windows_family()};
  return families;
}

Recipe recipe_of(std::span<const Sweep> sweeps, const AttentionProblem& problem, const Target& target) {
  // Winners are shared between the variants of a problem, so the fingerprint is that of the plainest.
  const AttentionOptions& options = problem.options;
  const AttentionOptions plainest{options.heads, options.head_dim, options.dtype};
  Recipe recipe;
  std::vector<SweepShape> shapes;
  std::string sources;
  for (const Sweep& sweep : sweeps) {
    const SweepShape& shape = shapes.emplace_back(sweep.index, problem);
    recipe.steps.push_back(sweep_step(sweep, shape, options, target.has_pdl()));
    recipe.steps.push_back(merge_step(shape, options, target.has_pdl()));
    sources += instantiate(sweep, shape, plainest).source() + recipe.steps.back().kernel.source;
  }
  recipe.fingerprint = source_hash(sources);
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
