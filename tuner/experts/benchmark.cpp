#include "tuner/experts/benchmark.hpp"

#include <cmath>

namespace nmgen {

ExpertsBenchmark::ExpertsBenchmark(Dispatcher& dispatcher, const ExpertsSpec& spec,
                                   const std::filesystem::path& database, int64_t rotation_bytes)
    : device_(dispatcher.device()),
      op_(spec, database),
      operands_{{{dispatcher, spec.projections()[0], spec.counts, rotation_bytes},
                 {dispatcher, spec.projections()[1], spec.counts, rotation_bytes}}},
      spacer_(device_),
      floor_(device_) {}

ExpertsMeasurement ExpertsBenchmark::measure(int64_t m, Routing routing) {
  const auto time = [&](const Contestant& contestant, const Spacer* spacer) {
    constexpr double lap_microseconds = 2000;
    constexpr int laps = 11;
    Stopwatch stopwatch(device_, contestant, lap_microseconds, spacer);
    for (int lap = 0; lap < laps; ++lap) stopwatch.lap();
    return stopwatch.median_microseconds();
  };
  const ExpertsSpec& spec = op_.spec();
  const std::array<GroupedWorkload, 2> workloads = {{{operands_[0], m, routing}, {operands_[1], m, routing}}};
  ExpertsMeasurement result;
  const double passes_over = std::max(0.0, 1 - 1.0 * spec.counts.active / spec.counts.total);
  const double used_experts = spec.counts.experts * (1 - std::pow(passes_over, m));
  double weight_bytes = 0;
  for (const int i : {0, 1}) {
    const ResolvedPlan& resolved = op_.resolve(device_, m, i);
    const Verdict verdict = workloads[i].check(resolved.plan);
    if (!verdict.fault.empty()) fail("it gave a wrong result at m={}: {}", m, verdict.fault);
    result.projections[i] = {resolved.info, verdict.relative_error,
                             time(workloads[i].contestant(resolved.plan), &spacer_)};
    weight_bytes += used_experts * static_cast<double>(operands_[i].projection.weight.packed_bytes());
  }
  result.floor = floor_.microseconds(static_cast<int64_t>(weight_bytes) + 1, operands_[0].rotation_bytes);

  const size_t workspace_bytes = op_.workspace_bytes(m);
  const auto workspace = device_.allocate(workspace_bytes);
  const auto routing_weights = uploaded(device_, random_values(m * spec.counts.active, DType::fp32, 1));
  const auto y = device_.allocate(m * spec.down.n * size_of(spec.down.dtype));
  const auto run = [&](int copy, Stream stream) {
    op_.run(device_, {{{operands_[0].copy_of_weights(copy)}, {operands_[1].copy_of_weights(copy)}}}, 0,
            {nullptr, workloads[0].x(), workloads[0].ids(copy), routing_weights.get(), y.get(), m, 0, 0,
             workspace.get(), workspace_bytes, stream});
  };
  run(0, nullptr);  // Nothing may be loaded while a graph is captured.
  device_.synchronize();
  result.nmgen = time({workloads[0].route_copies(), run}, &spacer_);
  result.back_to_back = time({workloads[0].route_copies(), run}, nullptr);
  return result;
}

}  // namespace nmgen
