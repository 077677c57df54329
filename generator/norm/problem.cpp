#include "generator/norm/problem.hpp"

#include <algorithm>

#include "formats/weight/linear_spec.hpp"
#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

const NumberFormat* codes_named(std::string_view name) {
  for (const NumberFormat* format : {numbers::int8, numbers::fp8}) {
    if (format->name == name) return format;
  }
  if (name != "none") fail("a norm's codes are none, int8 or fp8, and not '{}'", name);
  return nullptr;
}

}  // namespace

NormProblem::NormProblem(const NormOptions& options)
    : features(options.features), dtype(options.dtype), kind(options.kind), codes(codes_named(options.codes)) {
  if (!takes(features)) {
    fail("a norm's features are a multiple of {}, up to {}, and not {}", piece_columns, most_features, features);
  }
}

std::string_view NormProblem::codes_for(const WeightInfo& layer) {
  const Quant& quant = layer.quant;
  if (takes_static_fp8(layer)) return numbers::fp8->name;
  return quant.quantises_x() && !quant.static_activations && quant.outliers == 0 ? quant.activations->name : "none";
}

std::string NormProblem::key() const {
  return fmt::format("{}_norm k={} dtype={} codes={}", kind == NormKind::rms ? "rms" : "layer", features,
                     name_of(dtype), codes != nullptr ? codes->name : "none");
}

Recipe NormProblem::recipe(const Candidate& /*candidate*/, const Target& target) const {
  if (codes == numbers::fp8 && !target.has_fp8()) {
    fail("fp8 codes came with sm_89, but the {} is sm_{}", target.gpu, target.arch);
  }
  // Two pieces for each thread keep memory busy. A larger block would leave the product's no room to start beside it.
  constexpr int64_t most_threads = 512;
  constexpr int scratch_bytes = 3 * kernels::warp_size * sizeof(float);
  const int64_t threads = std::min(round_up(ceil_div(features, 2 * piece_columns), kernels::warp_size), most_threads);
  const Instantiation code{
      .name = fmt::format("nmgen_normalise_{}", features),
      .function = "normalise",
      .arguments = "NormArguments",
      .includes = {"norm/norm.cuh"},
      .threads = static_cast<int>(threads),
      .constants = {{"k", features}, {"centres", kind == NormKind::layer}},
      .members = {fmt::format("using Value = {};", name_of(dtype)),
                  fmt::format("using Code = {};", codes != nullptr ? codes->device_type : "void")}};
  const auto issue = [](const Call& any_call, const Launcher& launcher) {
    const auto& call = static_cast<const NormLaunch&>(any_call);
    launcher.launch(call.m, call.arguments);
  };
  return {.steps = {{code.kernel(scratch_bytes, 1, target.has_pdl()), issue}}};
}

}  // namespace nmgen
