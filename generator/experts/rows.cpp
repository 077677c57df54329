#include "generator/experts/rows.hpp"

#include "generator/linear/staging.hpp"

namespace nmgen {
namespace {

/// Whether x is staged whatever its address.
bool always_stages(const GroupedProblem& problem) {
  const Layout& layout = problem.layout();
  const WeightInfo& weight = layout.spec().weight;
  const bool must_gather = !problem.projection.is_down && problem.is_sorted();
  return must_gather || weight.quant.quantises_x() || layout.permutes_columns() || weight.k % row_piece_columns != 0;
}

bool may_stage(const GroupedProblem& problem) { return always_stages(problem) || !problem.projection.is_down; }

struct StagedRows {
  StagedRows(const GroupedProblem& problem, int64_t pairs, std::byte* workspace) {
    const LinearSpec& spec = problem.layout().spec();
    const StagingSpace space(problem.layout());
    const int64_t rows = pairs + spare_rows;
    WorkspaceParts parts(workspace);
    stride = round_up(space.padded_k(), row_piece_columns);
    if (may_stage(problem)) x = parts.take(rows * stride * spec.operand_bytes());
    if (spec.weight.quant.quantises_x()) scales = parts.take<float>(rows);
    if (space.x_form() == XForm::spread) {
      spread_stride = space.arranged_stride(rows);
      spread = parts.take<kernels::u16>(rows * spread_stride);
    }
    bytes = parts.bytes();
  }

  void* x = nullptr;
  int64_t stride;
  float* scales = nullptr;
  void* spread = nullptr;
  int64_t spread_stride = 0;
  size_t bytes;
};

Instantiation copy_x_code(const Layout& layout) {
  constexpr int64_t thread_pieces = 4;
  constexpr int64_t most_threads = 256;
  const WeightInfo& weight = layout.spec().weight;
  const int64_t pieces = ceil_div(weight.k, row_piece_columns);
  const int64_t threads = std::min(round_up(ceil_div(pieces, thread_pieces), kernels::warp_size), most_threads);
  Instantiation code{.name = fmt::format("nmgen_copy_x_{}", weight.k),
                     .function = "copy_x",
                     .arguments = "StagingArguments",
                     .threads = static_cast<int>(threads),
                     .constants = {{"k", weight.k}, {"pieces", std::min(thread_pieces, ceil_div(pieces, threads))}},
                     .members = {fmt::format("using Value = {};", name_of(weight.dtype))}};
  add_column_order(layout, code);
  return code;
}

Kernel row_kernel(const GroupedProblem& problem) {
  const Layout& layout = problem.layout();
  const Quant& quant = layout.spec().weight.quant;
  Instantiation code = quant.quantises_x() ? quantise_x_code(layout) : copy_x_code(layout);
  code.name += "_experts";
  problem.add_constants(code);
  code.constants.insert(code.constants.end(),
                        {{"active", problem.counts.active},
                         {"is_down", problem.projection.is_down},
                         {"reads_weights", layout.permutes_columns() || quant.static_activations}});
  wrap_in(code, "experts/rows.cuh", "for_row", "RowArguments");
  return code.kernel(kernels::warp_size * sizeof(float));
}

}  // namespace

size_t RowStaging::workspace_bytes(const GroupedProblem& problem, int64_t pairs) {
  return StagedRows(problem, pairs, nullptr).bytes;
}

bool RowStaging::spreads() const {
  return access_ == Access::tensor && StagingSpace(problem_.layout()).x_form() == XForm::spread;
}

bool RowStaging::stages(const GroupedLaunch& call) const {
  const kernels::LinearArguments& given = call.arguments;
  const int64_t row_bytes = given.x_stride * size_of(problem_.projection.weight.dtype);
  const bool is_aligned = (reinterpret_cast<uintptr_t>(given.x) | row_bytes) % StagingSpace::alignment == 0;
  return always_stages(problem_) || (may_stage(problem_) && (spreads() || !is_aligned));
}

std::vector<Step> RowStaging::steps() const {
  std::vector<Step> steps;
  const auto stage = [*this](const Call& any_call, const Launcher& launcher) {
    const auto& call = static_cast<const GroupedLaunch&>(any_call);
    if (!stages(call)) return;
    const StagedRows staged(problem_, call.routes.pairs, call.workspace.data());
    const kernels::StagingArguments own{.weights = call.arguments.weights,
                                        .x = call.arguments.x,
                                        .x_stride = call.arguments.x_stride,
                                        .staged_x = staged.x,
                                        .x_scales = staged.scales};
    launcher.launch(call.routes.pairs, kernels::RowArguments{own, call.routes, call.row_pairs});
  };
  if (may_stage(problem_)) steps.push_back({row_kernel(problem_), stage});
  if (!spreads()) return steps;

  const StagingKernel spreading = spread_x_kernel(problem_.layout());
  const auto spread = [*this, blocks = spreading.blocks](const Call& any_call, const Launcher& launcher) {
    const auto& call = static_cast<const GroupedLaunch&>(any_call);
    const StagedRows staged(problem_, call.routes.pairs, call.workspace.data());
    launcher.launch(blocks(call.routes.pairs),
                    kernels::StagingArguments{.x = stages(call) ? staged.x : call.arguments.x,
                                              .x_stride = stages(call) ? staged.stride : call.arguments.x_stride,
                                              .staged_x = staged.spread,
                                              .staged_stride = staged.spread_stride});
  };
  steps.push_back({spreading.kernel, spread});
  return steps;
}

kernels::GroupedArguments RowStaging::product_arguments(const GroupedLaunch& call) const {
  const bool reads_tokens = !problem_.projection.is_down && !stages(call);
  const StagedRows staged(problem_, call.routes.pairs, call.workspace.data());
  kernels::LinearArguments own = call.arguments;
  own.m = call.routes.pairs;
  own.constant_weights = !reads_tokens;  // Any earlier kernel of the layer has waited for what came before it.
  if (stages(call) || spreads()) {
    own.x = spreads() ? staged.spread : staged.x;
    own.x_stride = spreads() ? staged.spread_stride : staged.stride;
    own.x_scales = staged.scales;
    own.x_scale_stride = 1;
  }
  return {own, call.routes, call.list, reads_tokens ? problem_.counts.active : 1};
}

}  // namespace nmgen
