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
Step job_step(const Instantiation& code, int shared_bytes, int share, int spare = 0) {
  return {code.kernel(shared_bytes), [=](const Call& call, const Launcher& launcher) {
            const Job* job = std::get_if<Job>(&static_cast<const GraphJobLaunch&>(call).job);
            if (job != nullptr) launcher.launch(ceil_div(job->count + spare, share), *job);
          }};
}

template <class Job>
Step indexed_step(std::string_view name, std::string_view header) {
  constexpr int threads = 256;
  return job_step<Job>({fmt::format("nmgen_{}", name),
                        "for_each",
                        name,
                        {"graph/for_each.cuh", fmt::format("graph/{}.cuh", header)},
                        threads},
                       0, threads);
}

}  // namespace

Recipe GraphJobsProblem::recipe(const Candidate& /*candidate*/, const Target& /*target*/) const {
  constexpr int scan_warps = Scan::threads / kernels::warp_size;
  constexpr int sort_warps = SortPass::threads / kernels::warp_size;
#define NMGEN_JOB_STEP(name, header) indexed_step<kernels::name>(#name, #header),
  return {.steps = {NMGEN_INDEXED_JOBS(NMGEN_JOB_STEP)  //
                    job_step<Scan>({"nmgen_scan", "scan", "Scan", {"graph/scan.cuh"}, Scan::threads},
                                   scan_warps * sizeof(int), Scan::run, /*spare=*/1),
                    job_step<SortPass>(
                        {"nmgen_sort_pass", "sort_pass", "SortPass", {"graph/sort_pass.cuh"}, SortPass::threads},
                        sort_warps * SortPass::digits * sizeof(int), sort_warps * SortPass::run)}};
}

}  // namespace nmgen
