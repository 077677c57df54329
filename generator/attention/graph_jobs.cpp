#include "generator/attention/graph_jobs.hpp"

#include <fmt/core.h>

#include "generator/source.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using kernels::Scan;
using kernels::SortPass;

/// A block takes `share` of the job's count and `spare` more.
template <class Job>
Step job_step(std::string_view function, std::string_view job_name, int threads, int shared_bytes, int share,
              int spare = 0) {
  const std::vector<std::string> includes = {"for_each.cuh", "graph/kernels.cuh", "graph/locality_jobs.cuh",
                                             "graph/window_jobs.cuh", "top_k/arguments.cuh"};
  const Instantiation code{fmt::format("nmgen_{}", job_name), function, job_name, includes, threads};
  return {code.kernel(shared_bytes), [=](const Call& call, const Launcher& launcher) {
            const Job* job = std::get_if<Job>(&static_cast<const GraphJobLaunch&>(call).job);
            if (job != nullptr) launcher.launch(ceil_div(job->count + spare, share), *job);
          }};
}

}  // namespace

Recipe GraphJobsProblem::recipe(const Candidate& /*candidate*/, const Target& /*target*/) const {
  constexpr int threads = 256;
  constexpr int scan_warps = Scan::threads / kernels::warp_size;
  constexpr int sort_warps = SortPass::threads / kernels::warp_size;
#define NMGEN_JOB_STEP(name) job_step<kernels::name>("for_each", #name, threads, 0, threads),
  return {.steps = {NMGEN_INDEXED_JOBS(NMGEN_JOB_STEP)  //
                    job_step<Scan>("scan", "Scan", Scan::threads, scan_warps * sizeof(int), Scan::run, /*spare=*/1),
                    job_step<SortPass>("sort_pass", "SortPass", SortPass::threads,
                                       sort_warps * SortPass::digits * sizeof(int), sort_warps * SortPass::run)}};
}

}  // namespace nmgen
