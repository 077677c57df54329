#include "generator/linear/linear_problem.hpp"

#include <algorithm>

#include "formats/activation.hpp"
#include "formats/errors.hpp"
#include "generator/binaries.hpp"
#include "generator/family_search.hpp"
#include "generator/linear/family.hpp"
#include "generator/linear/staging.hpp"
#include "generator/linear/weight_layout.hpp"

namespace nmgen {
namespace {

auto cost_finder(const LinearProblem& problem, const Target& target) {
  const int64_t operand_bytes =
      problem.batch * (problem.weight.k + problem.output_columns()) * size_of(problem.weight.dtype);
  const auto memory_bytes = static_cast<double>(layout_bytes(problem.weight) + operand_bytes);
  return [&, memory_bytes](const LinearFamily& family, const Tiling& tiling) -> std::optional<Cost> {
    std::optional<Design> design = family.design(problem, target, tiling);
    if (!design || design->shared_bytes > target.shared_bytes()) return std::nullopt;
    design->cost.memory_bytes = memory_bytes;
    return design->cost;
  };
}

Instantiation instantiate(const LinearFamily& family, const LinearProblem& problem, const Design& design,
                          Activation activation) {
  const WeightInfo& weight = problem.weight;
  const Decoder decoder = decoder_of(weight);
  Constants constants = {{"n", weight.n}, {"k", weight.k}, {"shared_bytes", design.shared_bytes}};
  constants.insert(constants.end(), design.constants.begin(), design.constants.end());
  return {
      .name = fmt::format("nmgen_{}_{}x{}", family.name, weight.n, weight.k),
      .function = family.name,
      .arguments = family.arguments,
      .includes = {decoder.header, fmt::format("linear/{}.cuh", family.name)},
      .threads = design.threads,
      .resident = design.resident,
      .constants = std::move(constants),
      .members = {
          fmt::format("static constexpr bool gated = {}, has_outliers = {};", problem.gated, weight.quant.outliers > 0),
          fmt::format("using Value = {};", name_of(weight.dtype)), fmt::format("using Weights = {};", decoder.type),
          fmt::format("static float activate(float x) {{ return activations::{}(x); }}", name_of(activation))}};
}

kernels::LinearArguments rows_of(kernels::LinearArguments call, int64_t first, int64_t end, DType dtype) {
  const auto skipped_bytes = [&](int64_t stride) { return first * stride * size_of(dtype); };
  call.m = end - first;
  call.x = static_cast<const std::byte*>(call.x) + skipped_bytes(call.x_stride);
  call.y = static_cast<std::byte*>(call.y) + skipped_bytes(call.y_stride);
  if (call.residual != nullptr) {
    call.residual = static_cast<const std::byte*>(call.residual) + skipped_bytes(call.residual_stride);
  }
  return call;
}

}  // namespace

void require_valid_shape(const WeightInfo& info) {
  if (std::min(info.n, info.k) < 1 || std::max(info.n, info.k) > max_dimension) {
    fail("the weight is {}x{}, but n and k must be from 1 to {}", info.n, info.k, max_dimension);
  }
}

LinearProblem::LinearProblem(const WeightInfo& info, int64_t m, Activation applied, bool is_gated)
    : weight(info), batch(batch_buckets[bucket_index(m)]), activation(applied), gated(is_gated) {
  require_valid_shape(info);
  if (gated && info.n % 2 != 0) {
    fail("a gated weight holds the gate's rows and as many for the up projection, but this one has {}", info.n);
  }
}

size_t LinearProblem::workspace_bytes(int64_t m) const { return is_in_atoms(weight) ? staged_bytes(weight, m) : 0; }

std::string LinearProblem::key() const {
  return fmt::format("linear n={} k={} m={} pattern={} dtype={}{}", weight.n, weight.k, batch, weight.pattern.text(),
                     name_of(weight.dtype), gated ? " gated=1" : "");
}

std::string LinearProblem::variant() const { return std::string(name_of(activation)); }

std::vector<Candidate> LinearProblem::candidates(const Target& target) const {
  return all_candidates(linear_families(), *this, target, cost_finder(*this, target));
}

std::optional<Candidate> LinearProblem::find(std::string_view family, std::string_view tiling,
                                             const Target& target) const {
  return find_candidate(family_named(linear_families(), family), tiling, *this, target, cost_finder(*this, target));
}

Recipe LinearProblem::recipe(const Candidate& candidate, const Target& target) const {
  const LinearFamily& family = *family_named(linear_families(), candidate.family);
  const Design design = family.design(*this, target, candidate.tiling).value();
  const bool overlap = target.has_clusters();
  const bool staged = family.needs_aligned_x;

  Recipe recipe{.fingerprint = source_hash(instantiate(family, *this, design, Activation::none).source())};
  if (staged) recipe.steps.push_back(staging_step(weight, overlap));
  const auto add_product = [&](const Design& part, bool is_tail) {
    Instantiation code = instantiate(family, *this, part, activation);
    if (is_tail) code.name += "_tail";
    const auto issue = [=, info = weight, tail = design.tail, launch = part.launch](const Call& any_call,
                                                                                    const Launcher& launcher) {
      const auto& call = static_cast<const LinearLaunch&>(any_call);
      const kernels::LinearArguments all = staged ? after_staging(info, call) : call.arguments;
      const int64_t cut = tail ? tail->first_row(all.m) : all.m;
      if (!is_tail) return launch(rows_of(all, 0, cut, info.dtype), launcher);
      if (cut < all.m) launch(rows_of(all, cut, all.m, info.dtype), launcher);
    };
    recipe.steps.push_back({{code.name, code.source(), part.threads, part.shared_bytes, part.cluster, overlap}, issue});
  };
  add_product(design, false);
  if (design.tail) add_product(family.design(*this, target, design.tail->tiling).value(), true);
  return recipe;
}

}  // namespace nmgen
