#include "generator/linear/scatter.hpp"

#include "generator/source.hpp"
#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {

std::string ScatterProblem::key() const {
  return fmt::format("scatter dtype={} values={} piece={} slot={}", name_of(dtype), name_of(values_dtype), piece,
                     has_wide_slots ? 64 : 32);
}

Recipe ScatterProblem::recipe(const Candidate& /*candidate*/, const Target& /*target*/) const {
  constexpr int threads = 256;
  const Instantiation code{.name = "nmgen_scatter",
                           .function = "scatter",
                           .arguments = "ScatterArguments",
                           .includes = {"linear/scatter.cuh"},
                           .threads = threads,
                           .constants = {{"piece", piece}},
                           .members = {fmt::format("using Value = {};", name_of(dtype)),
                                       fmt::format("using Given = {};", name_of(values_dtype)),
                                       fmt::format("using Slot = {};", has_wide_slots ? "i64" : "int")}};
  const auto issue = [](const Call& call, const Launcher& launcher) {
    const kernels::ScatterArguments& arguments = static_cast<const ScatterLaunch&>(call).arguments;
    launcher.launch(ceil_div(arguments.pieces, threads), arguments);
  };
  return {.steps = {{code.kernel(), issue}}};
}

}  // namespace nmgen
