#include "generator/masks/family.hpp"

#include <limits>

#include "formats/numbers/number_format.hpp"
#include "generator/compiler/compiler.hpp"
#include "generator/linear/tensor_maps.hpp"
#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using kernels::masks::coded_features;
using kernels::masks::Heads;
using kernels::masks::Operands;
using kernels::masks::RowTerms;

constexpr int panel_features = 64;

/// The workspace holds the backward pass's terms, or a quantised pass's codes.
struct MaskWorkspace {
  static constexpr int alignment = 16;

  bool has_terms;
  bool has_codes;

  /// Gives each part its place from the address `start`, and returns their bytes.
  size_t divide(Operands& call, uintptr_t start) const {
    const int64_t rows = round_up(call.mask.shape.rows, tile_size);
    const int64_t columns = round_up(call.mask.shape.columns, tile_size);
    size_t used = 0;
    const auto take = [&]<class T>(T*& part, int64_t count_in_sequence) {
      part = reinterpret_cast<T*>(start + used);
      used += round_up(call.batch * count_in_sequence * sizeof(T), alignment);
    };
    if (has_terms) take(call.row_terms, call.heads * rows / RowTerms::rows);
    if (has_codes) {
      for (Heads* codes : {&call.codes.k, &call.codes.v}) {
        *codes = {nullptr, call.key_heads * columns * coded_features, coded_features, columns * coded_features};
        take(codes->data, codes->sequence_bytes);
      }
      take(call.codes.smoothing, call.key_heads);
      take(call.codes.tile_scales, call.key_heads * columns / tile_size);
    }
    return used;
  }

  Operands operands_of(const Call& call) const {
    Operands operands = static_cast<const MaskLaunch&>(call).operands;
    const auto start = reinterpret_cast<uintptr_t>(call.workspace.data());
    if (const size_t bytes = divide(operands, start); call.workspace.size() < bytes || start % alignment != 0) {
      fail("the workspace has {} bytes, but must have what `prepare` returns, here {}, aligned to {}",
           call.workspace.size(), bytes, alignment);
    }
    return operands;
  }
};

Instantiation mask_kernel(std::string_view function, std::string_view header, int threads, const MaskOptions& options) {
  return {.name = fmt::format("nmgen_{}_{}", function.substr(function.rfind(':') + 1), options.head_dim),
          .function = function,
          .arguments = "masks::Operands",
          .includes = {std::string(header)},
          .threads = threads,
          .constants = {{"d", options.head_dim}, {"bias", options.bias}, {"dropout", options.dropout}},
          .members = {fmt::format("using Value = {};", name_of(options.dtype)),
                      fmt::format("using Bias = {};", name_of(options.bias_dtype()))}};
}

int checked_blocks(int64_t count) {
  if (count > std::numeric_limits<int>::max() / 2) fail("the call has too many sequences, heads and tokens");
  return static_cast<int>(count);
}

/// Those that come before the sweeps.
std::vector<Step> preparing_steps(const MaskOptions& options, const MaskWorkspace& workspace, bool pdl) {
  std::vector<Step> steps;
  const auto add = [&](Instantiation code, int resident, int shared_bytes, int64_t (*blocks)(const Operands&)) {
    code.resident = resident;
    steps.push_back({code.kernel(shared_bytes, 1, pdl), [=](const Call& call, const Launcher& launcher) {
                       const Operands operands = workspace.operands_of(call);
                       launcher.launch(checked_blocks(operands.batch * blocks(operands)), operands);
                     }});
  };
  if (workspace.has_terms) {
    add(mask_kernel("masks::row_terms", "masks/gradients.cuh", 128, options), 0, 0,
        [](const Operands& call) { return call.heads * round_up(call.mask.shape.rows, tile_size) / RowTerms::rows; });
  }
  if (workspace.has_codes) {
    constexpr int teams = 32;
    add(mask_kernel("masks::find_smoothing", "masks/quantise.cuh", teams * coded_features / 8, options), 1,
        teams * 3 * coded_features * sizeof(float), [](const Operands& call) -> int64_t { return call.key_heads; });
    add(mask_kernel("masks::quantise_tiles", "masks/quantise.cuh", 128, options), 3, 16,
        [](const Operands& call) { return int64_t{2} * call.key_heads * call.mask.shape.lines(true); });
  }
  return steps;
}

Kernel sweep_kernel(const MaskSweep& sweep, const MaskOptions& options, bool pdl) {
  const MaskSweepShape& shape = sweep.shape;
  Instantiation code = mask_kernel(sweep.function, sweep.header, sweep.threads, options);
  if (!shape.is_forward) code.name += shape.by_columns ? "_by_columns" : "_by_rows";
  code.arguments = sweep.uses_tma ? "masks::WarpgroupSweepArguments" : "masks::SweepArguments";
  code.resident = sweep.resident;
  code.constants.insert(code.constants.end(), {{"by_columns", shape.by_columns},
                                               {"width", shape.width},
                                               {"slice_width", shape.slice_width},
                                               {"panels", shape.panels},
                                               {"own_panels", shape.own_panels()},
                                               {"own_operands", shape.own_operands()},
                                               {"own_tokens", sweep.own_tokens},
                                               {"step", sweep.step},
                                               {"shared_bytes", sweep.shared_bytes}});
  code.constants.insert(code.constants.end(), sweep.constants.begin(), sweep.constants.end());
  return code.kernel(sweep.shared_bytes, 1, pdl);
}

struct SweepIssuer {
  MaskSweep sweep;
  MaskWorkspace workspace;
  int d;
  int multiprocessors;

  void operator()(const Call& call, const Launcher& launcher) const {
    const kernels::masks::SweepArguments arguments = arguments_of(workspace.operands_of(call));
    const int blocks = sweep.is_persistent ? std::min(arguments.items, multiprocessors) : arguments.items;
    if (!sweep.uses_tma) return launcher.launch(blocks, arguments);

    kernels::masks::WarpgroupSweepArguments mapped{.sweep = arguments};
    const auto map = [&](const Heads& operand, bool is_of_columns, int box_tokens) {
      return map_of(matrices(arguments.call, operand, is_of_columns, box_tokens), launcher);
    };
    for (int i = 0; i < 2; ++i) {
      if (i < sweep.shape.own_operands()) mapped.own[i] = map(arguments.own[i], sweep.shape.by_columns, tile_size);
      mapped.streamed[i] = map(arguments.streamed[i], !sweep.shape.by_columns, sweep.step);
    }
    launcher.launch(blocks, mapped);
  }

  kernels::masks::SweepArguments arguments_of(const Operands& call) const {
    constexpr int64_t l2_share = 16 << 20;
    const MaskSweepShape& shape = sweep.shape;
    const int64_t planes = int64_t{call.batch} * (shape.by_columns ? call.key_heads : call.heads);
    const int items = checked_blocks(planes * call.mask.shape.lines(shape.by_columns) * (tile_size / sweep.own_tokens) *
                                     (shape.width / shape.slice_width));
    const int64_t heads_in_l2 = l2_share / shape.tile_bytes(2) / call.mask.shape.tokens(!shape.by_columns);
    const int64_t planes_in_l2 =
        shape.by_columns ? heads_in_l2 / call.group() : std::max<int64_t>(heads_in_l2, 1) * call.group();
    const auto together = static_cast<int>(std::clamp<int64_t>(planes_in_l2, 1, planes));
    if (workspace.has_codes) return {call, {call.q}, {call.codes.k, call.codes.v}, {call.out}, items, together};
    if (shape.is_forward) return {call, {call.q}, {call.k, call.v}, {call.out}, items, together};
    if (!shape.by_columns)
      return {call, {call.q, call.out_gradient}, {call.k, call.v}, {call.q_gradient}, items, together};
    return {call, {call.k, call.v}, {call.q, call.out_gradient}, {call.k_gradient, call.v_gradient}, items, together};
  }

  /// To TMA, a token's codes are one panel of 16-bit values.
  TiledMatrix matrices(const Operands& call, const Heads& operand, bool is_of_columns, int box_tokens) const {
    const int tokens = call.mask.shape.tokens(is_of_columns);
    const bool are_codes = workspace.has_codes && is_of_columns;
    return {.data = operand.data,
            .element_bytes = 2,
            .rows = are_codes ? round_up(tokens, tile_size) : tokens,
            .columns = are_codes ? panel_features : d,
            .row_bytes = operand.token_bytes,
            .box_rows = box_tokens,
            .box_columns = panel_features,
            .swizzle_bytes = 128,
            .stacks = {{{is_of_columns ? call.key_heads : call.heads, operand.head_bytes},
                        {call.batch, operand.sequence_bytes}}}};
  }
};

}  // namespace

std::vector<MaskSweepShape> MaskSweepShape::all_of(const MaskProblem& problem, const Target& target) {
  const auto width = static_cast<int>(round_up(problem.options.head_dim, panel_features));
  const int panels = problem.is_quantised_on(target) ? 1 : width / panel_features;
  if (problem.pass == Pass::forward) return {{true, false, width, width, panels}};
  return {{false, false, width, width, panels}, {false, true, width, width % 128 == 0 ? 128 : 64, panels}};
}

double MaskSweepShape::product_cycles() const {
  constexpr double cycles_for_feature = 8;  // 128 × 128 multiply-adds, at 2048 a cycle.
  const int slices = width / slice_width;
  return cycles_for_feature * width * (own_operands() * slices + (by_columns ? 2 : 1));
}

MaskFamily mask_wgmma_family();
MaskFamily mask_mma_family();

std::span<const MaskFamily> mask_families() {
  static const std::array families{mask_wgmma_family(), mask_mma_family()};
  return families;
}

Recipe recipe_of(std::span<const MaskSweep> sweeps, const MaskProblem& problem, const Target& target) {
  const MaskWorkspace workspace{problem.pass == Pass::backward, problem.is_quantised_on(target)};
  const auto steps_for = [&](const MaskOptions& options) {
    std::vector<Step> steps = preparing_steps(options, workspace, target.has_pdl());
    for (const MaskSweep& sweep : sweeps) {
      steps.push_back({sweep_kernel(sweep, options, target.has_pdl()),
                       SweepIssuer{sweep, workspace, options.head_dim, target.multiprocessors}});
    }
    return steps;
  };

  MaskOptions plainest = problem.options;  // The variants of a problem share their winner.
  plainest.fp32_bias = false;
  std::string sources;
  for (const Step& step : steps_for(plainest)) sources += step.kernel.source;
  return {steps_for(problem.options), source_hash(sources), [workspace](const Call& call) {
            Operands operands = static_cast<const MaskLaunch&>(call).operands;
            return workspace.divide(operands, 0);
          }};
}

}  // namespace nmgen
