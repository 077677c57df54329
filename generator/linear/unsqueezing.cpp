#include "generator/linear/unsqueezing.hpp"

#include "generator/compiler/compiler.hpp"
#include "generator/linear/staging.hpp"
#include "linear/expand_arguments.cuh"
#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr int line_bytes = 128;

bool unsqueezes(const Layout& layout, int64_t m) {
  return m > largest_squeezed_batch && layout.unsqueezed() != nullptr;
}

size_t room_for(const Layout& layout) { return line_bytes + layout.unsqueezed()->bytes(); }

LinearProblem dense_problem(const LinearProblem& problem) {
  return {std::shared_ptr<const Layout>(problem.layout, problem.layout->unsqueezed()), problem.batch};
}

std::string_view dense_family(const Target& target) { return target.has_wgmma() ? "warpgroup" : "multistage"; }

Candidate after_unsqueezing(Candidate dense, const Layout& layout) {
  constexpr double bytes_per_cycle = 1750;
  constexpr double ramp_cycles = 3000;  // The product cannot load its first weights early.
  dense.family = unsqueezed_family;
  dense.cost.idle_cycles +=
      ramp_cycles + static_cast<double>(layout.scales().end_offset() + layout.unsqueezed()->bytes()) / bytes_per_cycle;
  return dense;
}

std::byte* dense_weights(const Layout& layout, const LinearLaunch& call) {
  const size_t staging_bytes = StagingSpace(layout).bytes(call.arguments.m);
  if (const size_t needed = staging_bytes + room_for(layout); call.workspace.size() < needed)
    fail("this plan unsqueezes the weight, so it needs a workspace of {} bytes; it has {}", needed,
         call.workspace.size());
  std::byte* end_of_staging = call.workspace.data() + staging_bytes;
  return end_of_staging + -reinterpret_cast<uintptr_t>(end_of_staging) % line_bytes;
}

Step unsqueeze_step(const std::shared_ptr<const Layout>& layout, const Target& target) {
  constexpr int threads = 256;
  const WeightInfo& weight = layout->spec().weight;
  const kernels::ScaleLayout& scales = layout->scales();
  const int64_t strips = ceil_div(weight.n, TensorStep::rows);
  const Decoder& decoder = *layout->decoder(Access::tensor);
  Instantiation code{.name = fmt::format("nmgen_unsqueeze_{}x{}", weight.n, weight.k),
                     .function = "unsqueeze",
                     .arguments = "ExpandArguments",
                     .includes = {"linear/bitmaps/unsqueeze.cuh"},
                     .threads = threads,
                     .resident = 6,
                     .constants = {{"k", weight.k},
                                   {"strips", strips},
                                   {"scale_pieces", (scales.end_offset() - scales.first_byte) / 16}},
                     .members = {fmt::format("static constexpr i64 scales_offset = {}, dense_scales_offset = {};",
                                             scales.first_byte, layout->unsqueezed()->scales().first_byte),
                                 fmt::format("using Value = {};", name_of(weight.dtype))}};
  add_decoder(decoder, code);
  const int64_t blocks = ceil_div(strips * decoder.step.steps, threads / kernels::warp_size);
  return {code.kernel(0, 1, target.has_pdl()), [=](const Call& any_call, const Launcher& launcher) {
            const auto& call = static_cast<const LinearLaunch&>(any_call);
            launcher.launch(blocks, kernels::ExpandArguments{call.arguments.weights, dense_weights(*layout, call)});
          }};
}

}  // namespace

size_t unsqueezing_bytes(const Layout& layout, int64_t m) { return unsqueezes(layout, m) ? room_for(layout) : 0; }

std::vector<Candidate> unsqueezing_candidates(const LinearProblem& problem, const Target& target) {
  if (!unsqueezes(*problem.layout, problem.batch)) return {};
  std::vector<Candidate> found;
  for (Candidate& dense : dense_problem(problem).candidates(target)) {
    if (dense.family == dense_family(target)) found.push_back(after_unsqueezing(std::move(dense), *problem.layout));
  }
  return found;
}

std::optional<Candidate> find_unsqueezing(const LinearProblem& problem, std::string_view family,
                                          std::string_view tiling, const Target& target) {
  if (family != unsqueezed_family || !unsqueezes(*problem.layout, problem.batch)) return std::nullopt;
  std::optional<Candidate> dense = dense_problem(problem).find(dense_family(target), tiling, target);
  return dense ? std::optional(after_unsqueezing(*std::move(dense), *problem.layout)) : std::nullopt;
}

std::optional<Recipe> unsqueezing_recipe(const LinearProblem& problem, Candidate candidate, const Target& target) {
  if (candidate.family != unsqueezed_family) return std::nullopt;
  candidate.family = dense_family(target);
  Recipe recipe = dense_problem(problem).recipe(candidate, target);
  for (Step& step : recipe.steps) {
    step.issue = [issue = step.issue, layout = problem.layout](const Call& any_call, const Launcher& launcher) {
      LinearLaunch call = static_cast<const LinearLaunch&>(any_call);
      call.arguments.weights = reinterpret_cast<const kernels::u8*>(dense_weights(*layout, call));
      call.arguments.constant_weights = false;
      issue(call, launcher);
    };
  }
  recipe.steps.insert(recipe.steps.begin(), unsqueeze_step(problem.layout, target));
  recipe.fingerprint = source_hash(recipe.steps.front().kernel.source + "// " + recipe.fingerprint);
  return recipe;
}

}  // namespace nmgen
