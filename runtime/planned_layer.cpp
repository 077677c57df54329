#include "runtime/planned_layer.hpp"

namespace nmgen {

const ResolvedPlan& PlannedLayer::resolve(int64_t m) {
  return plans_.resolve(bucket_index(m), [&] { return layer.problem(m); });
}

void PlannedLayer::prepare(int64_t max_m) {
  std::vector<LinearProblem> problems;
  for (size_t i = 0; i <= bucket_index(max_m); ++i) problems.push_back(layer.problem(batch_buckets[i]));
  std::vector<const Problem*> pointers;
  pointers.reserve(problems.size());
  for (const LinearProblem& problem : problems) pointers.push_back(&problem);
  dispatcher().prepare(pointers);
  for (const LinearProblem& problem : problems) resolve(problem.batch);
}

void PlannedLayer::run(const LinearCall& call) {
  if (call.m == 0) return;  // Empty operands may well be null.
  const LinearLaunch launch = layer.bind(call);
  resolve(call.m).plan.run(launch);
}

}  // namespace nmgen
