#include "generator/linear/problem.hpp"

#include <algorithm>
#include <atomic>

#include "formats/weight/wide_rows.hpp"
#include "generator/compiler/compiler.hpp"
#include "generator/linear/family.hpp"
#include "generator/linear/staging.hpp"
#include "generator/linear/unsqueezing.hpp"
#include "generator/problem.hpp"
#include "linear/expand_arguments.cuh"
#include "support/errors.hpp"

namespace nmgen {
namespace {

/// That a small kernel before the product adds.
constexpr double launch_cycles = 1600;

/// A family on `mma` reorders x in its registers where the layout allows that, which saves a launch.
LinearFamily as_it_reads(LinearFamily family, const Layout& layout) {
  const bool is_on_mma = family.access == Access::tensor && family.arguments == "LinearArguments";
  if (is_on_mma && layout.decoder(Access::unstaged) != nullptr) family.access = Access::unstaged;
  return family;
}

auto cost_finder(const LinearProblem& problem, const Target& target) {
  require_runs_on(target, problem.weight);
  if (problem.writes_codes && !target.has_fp8()) {
    fail("fp8 codes came with sm_89, but the {} is sm_{}", target.gpu, target.arch);
  }
  const int64_t token_bytes =
      problem.weight.k * problem.operand_bytes() + problem.output_columns() * size_of(problem.weight.dtype);
  const auto memory_bytes = static_cast<double>(problem.layout->scales().end_offset() + problem.batch * token_bytes);
  return [&, memory_bytes](const LinearFamily& family, const Tiling& tiling) -> std::optional<Cost> {
    std::optional<Design> design = family.design(problem, target, tiling);
    if (!design || design->shared_bytes > target.shared_bytes()) return std::nullopt;
    design->cost.memory_bytes = memory_bytes;
    const Layout& layout = *problem.layout;
    if (as_it_reads(family, layout).access == Access::tensor &&
        (problem.tensor_step().x_form != XForm::rows || layout.decoder(Access::unstaged) != nullptr))
      design->cost.idle_cycles += launch_cycles;
    add_low_cost(layout, design->cost);
    return design->cost;
  };
}

Instantiation instantiate(const LinearFamily& family, const LinearProblem& problem, const Design& design,
                          Activation activation) {
  return product_code(family, *problem.layout, design, fmt::format("activations::{}(x)", name_of(activation)));
}

kernels::LinearArguments rows_of(kernels::LinearArguments call, int64_t first, int64_t end, const Layout& layout) {
  const LinearSpec& spec = layout.spec();
  const WeightInfo& weight = spec.weight;
  call.m = end - first;
  if (first > 0) call.constant_weights = true;  // The launch for the first rows has waited for their writer.
  call.x = static_cast<const std::byte*>(call.x) + first * call.x_stride * spec.operand_bytes();
  call.y = static_cast<std::byte*>(call.y) + first * call.y_stride * spec.output_bytes();
  if (call.residual != nullptr) {
    call.residual = static_cast<const std::byte*>(call.residual) + first * call.residual_stride * size_of(weight.dtype);
  }
  if (call.x_scales != nullptr) call.x_scales += first * call.x_scale_stride;
  if (call.addend != nullptr) call.addend += first * round_up(weight.n, 2);
  if (const WideRowsLayout* wide = layout.wide_rows())
    call.low_products =
        static_cast<std::byte*>(call.low_products) + first * wide->products_stride() * size_of(weight.dtype);
  return call;
}

/// The first row of a call's tail, or m. Estimating that takes a third as long as a launch, so the last is kept.
class TailFinder {
 public:
  explicit TailFinder(std::optional<Tail> tail) : tail_(std::move(tail)) {}

  int64_t first_row(int64_t m) {
    if (!tail_) return m;
    Answer answer = last_;
    if (answer.m != m) last_ = answer = {static_cast<uint32_t>(m), static_cast<uint32_t>(tail_->first_row(m))};
    return answer.first_row;
  }

 private:
  struct alignas(uint64_t) Answer {
    uint32_t m;
    uint32_t first_row;
  };

  std::optional<Tail> tail_;
  std::atomic<Answer> last_{};
};

LinearFamily family_of(const Candidate& candidate, const Layout& layout) {
  return as_it_reads(*family_named(linear_families(), candidate.family), layout);
}

/// Adds its step, and that of any tail. `arguments_of` is given each LinearLaunch.
void add_product(const LinearProblem& problem, const Candidate& candidate, const Target& target, Recipe& recipe,
                 const auto& arguments_of) {
  const LinearFamily family = family_of(candidate, *problem.layout);
  const Design design = family.design(problem, target, candidate.tiling).value();
  const auto tail = std::make_shared<TailFinder>(design.tail);
  const auto add = [&](const Design& part, bool is_tail) {
    Instantiation code = instantiate(family, problem, part, problem.activation);
    if (problem.writes_codes) code.constants.emplace_back("writes_codes", true);
    if (is_tail) code.name += "_tail";
    const auto issue = [=, layout = problem.layout, launch = part.launch](const Call& call, const Launcher& launcher) {
      const kernels::LinearArguments all = arguments_of(static_cast<const LinearLaunch&>(call));
      const int64_t cut = tail->first_row(all.m);
      if (!is_tail) return launch(rows_of(all, 0, cut, *layout), launcher);
      if (cut < all.m) launch(rows_of(all, cut, all.m, *layout), launcher);
    };
    recipe.steps.push_back({code.kernel(part.shared_bytes, part.cluster), issue});
  };
  add(design, false);
  if (design.tail) add(family.design(problem, target, design.tail->tiling).value(), true);
}

}  // namespace

Instantiation product_code(const LinearFamily& family, const Layout& layout, const Design& design,
                           std::string_view activation) {
  const WeightInfo& weight = layout.spec().weight;
  // Divided before they are rounded, the products of low codes are no nearer to overflow than y is.
  const std::string result = layout.holds_low_codes() ? fmt::format("x / {}", low_steps) : std::string(activation);
  Instantiation code{.name = fmt::format("nmgen_{}_{}x{}", family.name, weight.n, weight.k),
                     .function = family.name,
                     .arguments = family.arguments,
                     .includes = {fmt::format("linear/{}.cuh", family.name)},
                     .threads = design.threads,
                     .resident = design.resident,
                     .constants = {{"n", weight.n}, {"k", weight.k}, {"shared_bytes", design.shared_bytes}},
                     .members = {fmt::format("static constexpr bool gated = {}, has_outliers = {};",
                                             layout.spec().gated, weight.quant.outliers > 0),
                                 fmt::format("static float activate(float x) {{ return {}; }}", result),
                                 fmt::format("using Value = {};", name_of(weight.dtype))}};
  code.constants.insert(code.constants.end(), design.constants.begin(), design.constants.end());
  add_decoder(*layout.decoder(family.access), code);
  add_wide_rows(layout, code);
  return code;
}

bool can_run(const Target& target, const Quant& quant) { return quant.activations != numbers::fp8 || target.has_fp8(); }

void require_runs_on(const Target& target, const WeightInfo& weight) {
  if (can_run(target, weight.quant)) return;
  fail("{} needs fp8 arithmetic, which came with sm_89, but the {} is sm_{}; {}", weight.quant.text(weight.dtype),
       target.gpu, target.arch,
       weight.quant.weights == numbers::fp8 ? "w8a16-fp8 runs the same weights there"
                                            : "take a quant with 16-bit activations, such as w4a16");
}

size_t linear_workspace_bytes(const Layout& layout, int64_t m) {
  return StagingSpace(layout).bytes(m) + unsqueezing_bytes(layout, m);
}

std::optional<LinearProblem> LinearProblem::of_key(std::string_view key) try {
  LinearProblem problem(LinearSpec::parse(key), key_number(key, "m"));
  return problem.key() == key ? std::optional(std::move(problem)) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

std::vector<Candidate> LinearProblem::candidates(const Target& target) const {
  std::vector<Candidate> all = all_candidates(linear_families(), *this, target, cost_finder(*this, target));
  const auto others = std::ssize(all);
  std::ranges::move(unsqueezing_candidates(*this, target), std::back_inserter(all));
  std::ranges::inplace_merge(all, all.begin() + others, {},
                             [](const Candidate& one) { return one.cost.microseconds(); });
  return all;
}

std::optional<Candidate> LinearProblem::find(std::string_view family, std::string_view tiling,
                                             const Target& target) const {
  if (auto found = find_unsqueezing(*this, family, tiling, target)) return found;
  return find_candidate(family_named(linear_families(), family), tiling, *this, target, cost_finder(*this, target));
}

Recipe LinearProblem::recipe(const Candidate& candidate, const Target& target) const {
  if (auto recipe = unsqueezing_recipe(*this, candidate, target)) return *std::move(recipe);
  const LinearFamily family = family_of(candidate, *layout);
  const Design design = family.design(*this, target, candidate.tiling).value();
  const Staging staging(layout, family.access);

  Recipe recipe{.fingerprint = source_hash(instantiate(family, *this, design, Activation::none).source())};
  recipe.steps = staging.steps();
  if (const WideRowsLayout* wide = layout->wide_rows()) {
    const LinearProblem low(wide->low(), batch);
    const std::vector<Candidate> all = low.candidates(target);
    const auto shares_x = [&](const Candidate& one) { return family_of(one, *low.layout).access == family.access; };
    add_product(low, all.at(std::ranges::find_if(all, shares_x) - all.begin()), target, recipe,
                [=](const LinearLaunch& call) { return low_call(staging.product_arguments(call), *wide); });
  }
  add_product(*this, candidate, target, recipe,
              [=](const LinearLaunch& call) { return staging.product_arguments(call); });
  for (Step& step : recipe.steps) step.kernel.pdl = target.has_pdl();
  return recipe;
}

Recipe ExpandProblem::recipe(const Candidate& /*candidate*/, const Target& /*target*/) const {
  constexpr int threads = 256;
  constexpr int run_columns = 8 * threads;
  const WeightInfo& weight = layout_->spec().weight;
  Instantiation code{.name = fmt::format("nmgen_expand_{}", weight.k),
                     .function = "expand",
                     .arguments = "ExpandArguments",
                     .includes = {"linear/expand.cuh"},
                     .threads = threads,
                     .constants = {{"k", weight.k}, {"run_columns", run_columns}},
                     .members = {fmt::format("using Value = {};", name_of(weight.dtype))}};
  add_decoder(*layout_->decoder(Access::scalar), code);
  add_column_order(*layout_, code);
  add_wide_rows(*layout_, code);
  const auto issue = [k = weight.k](const Call& any_call, const Launcher& launcher) {
    const auto& call = static_cast<const ExpandLaunch&>(any_call);
    const kernels::ExpandArguments arguments{static_cast<const kernels::u8*>(call.weights), call.dense, call.first_row,
                                             call.row_step};
    launcher.launch(call.rows * ceil_div(k, run_columns), arguments);
  };
  return {.steps = {{code.kernel(), issue}}};
}

void add_decoder(const Decoder& decoder, Instantiation& code) {
  code.includes.insert(code.includes.begin(), decoder.headers.begin(), decoder.headers.end());
  code.members.push_back(fmt::format("using Weights = {};", decoder.type));
}

void add_column_order(const Layout& layout, Instantiation& code, bool applies) {
  const bool permutes = applies && layout.permutes_columns();
  code.members.push_back(fmt::format("static constexpr bool permutes = {};", permutes));
  if (permutes) {
    code.members.push_back(fmt::format("static constexpr i64 columns_offset = {};", layout.scales().columns_offset()));
  }
}

void add_wide_rows(const Layout& layout, Instantiation& code) {
  const WideRowsLayout* wide = layout.wide_rows();
  if (wide == nullptr) return;
  code.includes.emplace_back("linear/wide_rows.cuh");
  code.constants.emplace_back("low_stride", wide->products_stride());
  code.members.push_back(fmt::format("using WideRows = WideRowsIn<{},\n      {}, {}, {}, {}>;",
                                     layout.decoder(Access::scalar)->type, wide->low()->decoder(Access::scalar)->type,
                                     wide->slots_offset(), wide->low_offset(), low_steps));
}

kernels::LinearArguments low_call(kernels::LinearArguments call, const WideRowsLayout& wide_rows) {
  call.weights += wide_rows.low_offset();
  call.y = call.low_products;
  call.y_stride = wide_rows.products_stride();
  call.bias = call.residual = nullptr;
  return call;
}

void add_low_cost(const Layout& layout, Cost& cost) {
  if (layout.wide_rows() == nullptr) return;
  const double factor = 1 + 1.0 * slots_per_panel(layout.spec().weight.quant) / panel_rows;
  for (double* term : {&cost.memory_bytes, &cost.l2_bytes, &cost.cycles}) *term *= factor;
  cost.idle_cycles += 2 * launch_cycles;
}

}  // namespace nmgen
