#include "generator/experts/problem.hpp"

#include <cmath>

#include "generator/compiler/compiler.hpp"
#include "generator/experts/family.hpp"
#include "generator/experts/rows.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

/// Exact, as a hexadecimal literal is.
std::string literal(float value) { return fmt::format("{:a}F", double{value}); }

/// Each is an expression in x, and passes a NaN on.
std::string gate_expression(const ExpertActivation& activation) {
  const std::string x = std::isinf(activation.limit) ? "x" : fmt::format("smaller({}, x)", literal(activation.limit));
  const std::string value =
      activation.alpha == 1 ? fmt::format("activations::{}({})", name_of(activation.function), x)
                            : fmt::format("activations::times_sigmoid({0}, {1} * {0})", x, literal(activation.alpha));
  return activation.squared ? fmt::format("{0} * {0}", value) : value;
}

std::string up_expression(const ExpertActivation& activation) {
  const std::string x =
      std::isinf(activation.limit) ? "x" : fmt::format("larger(smaller({0}, x), -{0})", literal(activation.limit));
  return activation.up_offset == 0 ? x : fmt::format("{} + {}", x, literal(activation.up_offset));
}

auto grouped_cost_finder(const GroupedProblem& problem, const Target& target) {
  require_runs_on(target, problem.projection.weight);
  return
      [&, bytes = problem.expected_bytes()](const GroupedFamily& family, const Tiling& tiling) -> std::optional<Cost> {
        std::optional<Design> design = family.design(target, tiling);
        if (!design) return std::nullopt;
        add_low_cost(problem.layout(), design->cost);
        design->cost.memory_bytes = bytes;
        return design->cost;
      };
}

Access access_of(const Candidate& candidate) { return family_named(linear_families(), candidate.family)->access; }

/// The product of the low codes of wide rows, on the same segments and x as `candidate`.
Step low_step(const GroupedProblem& problem, const Candidate& candidate, const Target& target,
              const RowStaging& staging) {
  GroupedProblem low = problem;
  low.stack = problem.stack.low();
  low.projection = {low.layout().spec().weight, problem.projection.is_down};
  const int tokens = candidate.tiling["token_tile"];
  const std::vector<Candidate> all = low.candidates(target);
  const auto fits = [&](const Candidate& one) {
    return one.tiling["token_tile"] == tokens && access_of(one) == access_of(candidate);
  };
  const Candidate& chosen = all.at(std::ranges::find_if(all, fits) - all.begin());
  const GroupedFamily family(*family_named(linear_families(), chosen.family), low, tokens);
  const Design design = family.design(target, chosen.tiling).value();
  const auto issue = [staging, launch = family.launch(design, chosen.tiling, target),
                      wide = *problem.layout().wide_rows()](const Call& call, const Launcher& launcher) {
    kernels::GroupedArguments arguments = staging.product_arguments(static_cast<const GroupedLaunch&>(call));
    arguments.call = low_call(arguments.call, wide);
    launch(arguments, launcher);
  };
  return {family.code(design, "x").kernel(design.shared_bytes, design.cluster), issue};
}

}  // namespace

GroupedProblem::GroupedProblem(const Projection& its_projection, const ExpertCounts& its_counts, int64_t m)
    : projection(its_projection), counts(its_counts), stack(projection.weight, projection.gated), batch(bucket_of(m)) {
  counts.require_valid();
}

std::optional<GroupedProblem> GroupedProblem::of_key(std::string_view key) try {
  const auto number = [&](std::string_view name) { return static_cast<int>(key_number(key, name)); };
  const LinearSpec spec = LinearSpec::parse(key);
  const ExpertCounts counts{number("experts"), number("active"), std::max(number("experts"), number("total"))};
  GroupedProblem problem({spec.weight, number("down") == 1, spec.gated}, counts, key_number(key, "m"));
  return problem.key() == key ? std::optional(std::move(problem)) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

/// An expert's tokens are close to a Poisson count.
double GroupedProblem::expected_segments(int token_tile) const {
  const double mean = 1.0 * batch * counts.active / counts.total;
  if (!is_sorted()) return mean * counts.experts;
  double segments = 0;
  double log_chance = -mean;
  for (int tokens = 1; tokens < mean + 8 * std::sqrt(mean) + 8; ++tokens) {
    log_chance += std::log(mean / tokens);
    segments += std::exp(log_chance) * static_cast<double>(ceil_div(std::min(tokens, batch), token_tile));
  }
  return segments * counts.experts;
}

double GroupedProblem::expected_bytes() const {
  const LinearSpec& spec = layout().spec();
  const int64_t row_bytes = spec.weight.k * spec.operand_bytes() + spec.output_columns() * size_of(spec.weight.dtype);
  return expected_segments(batch) * static_cast<double>(layout().bytes()) +
         expected_segments(1) * static_cast<double>(row_bytes);
}

void GroupedProblem::add_constants(Instantiation& code) const {
  code.constants.insert(code.constants.end(),
                        {{"experts", counts.experts}, {"active", counts.active}, {"is_sorted", is_sorted()}});
  code.members.push_back(fmt::format("static constexpr i64 expert_bytes = {};", stack.stride()));
}

std::string GroupedProblem::key_of(const LinearSpec& spec) const {
  std::string text =
      fmt::format("experts {} experts={} active={}", spec.key_fields(batch), counts.experts, counts.active);
  if (counts.total != counts.experts) text += fmt::format(" total={}", counts.total);
  return projection.is_down ? text + " down=1" : text;
}

std::string GroupedProblem::variant() const {
  return gate_expression(projection.activation) + "; " + up_expression(projection.activation);
}

std::vector<Candidate> GroupedProblem::candidates(const Target& target) const {
  return all_candidates<GroupedFamily>(grouped_families(*this), *this, target, grouped_cost_finder(*this, target));
}

std::optional<Candidate> GroupedProblem::find(std::string_view family, std::string_view tiling,
                                              const Target& target) const {
  const LinearFamily* linear = family_named(linear_families(), family);
  const auto tokens = static_cast<int>(key_number(fmt::format(" {}", tiling), "token_tile"));
  if (linear == nullptr || tokens < 1) return std::nullopt;
  const GroupedFamily grouped(*linear, *this, tokens);
  return find_candidate(&grouped, tiling, *this, target, grouped_cost_finder(*this, target));
}

Recipe GroupedProblem::recipe(const Candidate& candidate, const Target& target) const {
  const int tokens = candidate.tiling["token_tile"];
  const LinearFamily& linear = *family_named(linear_families(), candidate.family);
  const GroupedFamily family(linear, *this, tokens);
  const Design design = family.design(target, candidate.tiling).value();
  const auto code_for = [&](const ExpertActivation& activation) {
    Instantiation code = family.code(design, gate_expression(activation));
    code.members.push_back(
        fmt::format("static float activate_up(float x) {{ return {}; }}", up_expression(activation)));
    return code;
  };

  const RowStaging staging(*this, linear.access);
  Recipe recipe{.steps = staging.steps(),
                .fingerprint = source_hash(code_for({}).source()),
                .prepare = [tokens](const Call& /*call*/) -> size_t { return tokens; }};
  if (layout().wide_rows() != nullptr) recipe.steps.push_back(low_step(*this, candidate, target, staging));
  const auto issue = [staging, launch = family.launch(design, candidate.tiling, target)](const Call& call,
                                                                                         const Launcher& launcher) {
    launch(staging.product_arguments(static_cast<const GroupedLaunch&>(call)), launcher);
  };
  recipe.steps.push_back({code_for(projection.activation).kernel(design.shared_bytes, design.cluster), issue});
  for (Step& step : recipe.steps) step.kernel.pdl = target.has_pdl();
  return recipe;
}

void wrap_in(Instantiation& code, std::string_view header, std::string_view wrapper, std::string_view arguments) {
  code.includes.emplace_back(header);
  code.members.push_back(fmt::format("template <class Config = {}_config>", code.name));
  code.members.push_back(fmt::format("static void run(const {}& call, auto... row) {{ {}<Config>(call, row...); }}",
                                     code.arguments, code.function));
  code.function = wrapper;
  code.arguments = arguments;
}

}  // namespace nmgen
