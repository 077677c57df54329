#include "generator/linear/linear_problem.hpp"

#include <algorithm>
#include <atomic>

#include "formats/weight/activation.hpp"
#include "generator/binaries.hpp"
#include "generator/family_search.hpp"
#include "generator/linear/decoder.hpp"
#include "generator/linear/family.hpp"
#include "generator/linear/staging.hpp"
#include "generator/linear/weight_layout.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

auto cost_finder(const LinearProblem& problem, const Target& target) {
  if (!can_run(target, problem.weight.quant)) {
    fail("{} needs fp8 arithmetic, which came with sm_89, but the {} is sm_{}; w8a16-fp8 runs the same weights there",
         problem.weight.quant.text(problem.weight.dtype), target.gpu, target.arch);
  }
  const int64_t token_bytes =
      problem.weight.k * operand_bytes(problem.weight) + problem.output_columns() * size_of(problem.weight.dtype);
  const auto memory_bytes = static_cast<double>(layout_bytes(problem.weight) + problem.batch * token_bytes);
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
  Instantiation code{
      .name = fmt::format("nmgen_{}_{}x{}", family.name, weight.n, weight.k),
      .function = family.name,
      .arguments = family.arguments,
      .includes = {fmt::format("linear/{}.cuh", family.name)},
      .threads = design.threads,
      .resident = design.resident,
      .constants = {{"n", weight.n}, {"k", weight.k}, {"shared_bytes", design.shared_bytes}},
      .members = {
          fmt::format("static constexpr bool gated = {}, has_outliers = {};", problem.gated, weight.quant.outliers > 0),
          fmt::format("static float activate(float x) {{ return activations::{}(x); }}", name_of(activation)),
          fmt::format("using Value = {};", name_of(weight.dtype))}};
  code.constants.insert(code.constants.end(), design.constants.begin(), design.constants.end());
  (family.uses_tensor_cores ? tensor_decoder_of(weight, problem.split_parts()) : decoder_of(weight)).add_to(code);
  return code;
}

kernels::LinearArguments rows_of(kernels::LinearArguments call, int64_t first, int64_t end, const WeightInfo& weight) {
  const auto skipped_bytes = [&](int64_t stride) { return first * stride * size_of(weight.dtype); };
  call.m = end - first;
  if (first > 0) call.constant_weights = true;  // The launch for the first rows has waited for their writer.
  call.x = static_cast<const std::byte*>(call.x) + first * call.x_stride * operand_bytes(weight);
  call.y = static_cast<std::byte*>(call.y) + skipped_bytes(call.y_stride);
  if (call.residual != nullptr) {
    call.residual = static_cast<const std::byte*>(call.residual) + skipped_bytes(call.residual_stride);
  }
  if (call.x_scales != nullptr) call.x_scales += first * call.x_scale_stride;
  if (call.addend != nullptr) call.addend += first * round_up(weight.n, 2);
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

}  // namespace

std::string quant_field(const WeightInfo& info) {
  return info.quant.is_none() ? "" : " quant=" + info.quant.text(info.dtype);
}

bool can_run(const Target& target, const Quant& quant) {
  return quant.activations != numbers::fp8 || target.arch >= 89;
}

LinearProblem::LinearProblem(const WeightInfo& info, int64_t m, Activation applied, bool is_gated,
                             Fp32Products products)
    : weight(laid_out(info, is_gated)),
      batch(batch_buckets[bucket_index(m)]),
      activation(applied),
      gated(is_gated),
      fp32(info.dtype == DType::fp32 ? products : Fp32Products::accurate) {
  require_valid_shape(info);
  if (gated && info.n % 2 != 0) {
    fail("a gated weight holds the gate's rows and as many for the up projection, but this one has {}", info.n);
  }
}

size_t LinearProblem::workspace_bytes(int64_t m) const { return StagingSpace(weight).bytes(m); }

std::string LinearProblem::key() const {
  return fmt::format("linear n={} k={} m={} pattern={} dtype={}{}{}{}{}", weight.n, weight.k, batch,
                     weight.pattern.text(), name_of(weight.dtype), quant_field(weight), gated ? " gated=1" : "",
                     weight.permuted ? " permuted=1" : "",
                     fp32 == Fp32Products::exact  ? " exact=1"
                     : fp32 == Fp32Products::fast ? " fast=1"
                                                  : "");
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
  const Staging staging(*this, family.uses_tensor_cores);

  Recipe recipe{.fingerprint = source_hash(instantiate(family, *this, design, Activation::none).source())};
  recipe.steps = staging.steps(overlap);
  const auto tail = std::make_shared<TailFinder>(design.tail);
  const auto add_product = [&](const Design& part, bool is_tail) {
    Instantiation code = instantiate(family, *this, part, activation);
    if (is_tail) code.name += "_tail";
    const auto issue = [=, info = weight, launch = part.launch](const Call& any_call, const Launcher& launcher) {
      const auto& call = static_cast<const LinearLaunch&>(any_call);
      const kernels::LinearArguments all = staging.product_arguments(call);
      const int64_t cut = tail->first_row(all.m);
      if (!is_tail) return launch(rows_of(all, 0, cut, info), launcher);
      if (cut < all.m) launch(rows_of(all, cut, all.m, info), launcher);
    };
    recipe.steps.push_back({code.kernel(part.shared_bytes, part.cluster, overlap), issue, is_tail});
  };
  add_product(design, false);
  if (design.tail) add_product(family.design(*this, target, design.tail->tiling).value(), true);
  return recipe;
}

}  // namespace nmgen
