#include "generator/linear/expand_problem.hpp"

#include "generator/linear/decoder.hpp"
#include "generator/linear/linear_problem.hpp"
#include "generator/source.hpp"
#include "linear/arguments.cuh"
#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr int threads = 256;
constexpr int run_columns = 8 * threads;

}  // namespace

std::string ExpandProblem::key() const {
  return fmt::format("expand n={} k={} pattern={} dtype={}{}{}", weight_.n, weight_.k, weight_.pattern.text(),
                     name_of(weight_.dtype), quant_field(weight_), weight_.permuted ? " permuted=1" : "");
}

Recipe ExpandProblem::recipe(const Candidate& /*candidate*/, const Target& /*target*/) const {
  Instantiation code{.name = fmt::format("nmgen_expand_{}", weight_.k),
                     .function = "expand",
                     .arguments = "LinearArguments",
                     .includes = {"linear/expand.cuh"},
                     .threads = threads,
                     .constants = {{"k", weight_.k}, {"run_columns", run_columns}},
                     .members = {fmt::format("using Value = {};", name_of(weight_.dtype))}};
  decoder_of(weight_).add_to(code);
  describe_column_order(weight_, code);
  const auto issue = [weight = weight_](const Call& any_call, const Launcher& launcher) {
    const auto& call = static_cast<const ExpandLaunch&>(any_call);
    const kernels::LinearArguments arguments{
        .weights = static_cast<const kernels::u8*>(call.weights), .y = call.dense, .y_stride = weight.k};
    launcher.launch(weight.n * ceil_div(weight.k, run_columns), arguments);
  };
  return {.steps = {{code.kernel(), issue}}};
}

}  // namespace nmgen
