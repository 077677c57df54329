#include "generator/compress/jobs.hpp"

#include <fmt/core.h>

namespace nmgen {
namespace {

template <class Job>
Step compress_step(std::string_view name, std::string_view header) {
  constexpr int threads = 128;
  const Instantiation code{fmt::format("nmgen_{}", name),
                           "for_each",
                           name,
                           {"for_each.cuh", fmt::format("compress/{}.cuh", header)},
                           threads};
  return {code.kernel(), [](const Call& call, const Launcher& launcher) {
            const Job* job = std::get_if<Job>(&static_cast<const CompressJobLaunch&>(call).job);
            if (job != nullptr && job->count > 0) launcher.launch(ceil_div(job->count, threads), *job);
          }};
}

}  // namespace

Recipe CompressJobsProblem::recipe(const Candidate& /*candidate*/, const Target& /*target*/) const {
#define NMGEN_COMPRESS_STEP(name, header) compress_step<kernels::name>(#name, #header),
  return {.steps = {NMGEN_COMPRESS_JOBS(NMGEN_COMPRESS_STEP)}};
}

}  // namespace nmgen
