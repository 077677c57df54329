#include "tuner/linear_jobs.hpp"

#include "reference/random_weight.hpp"

namespace nmgen {
namespace {

bool are_for(const LinearOperands& operands, const WeightInfo& weight, const LinearProblem& problem) {
  const LinearProblem held = operands.layer.problem(problem.batch);
  return operands.layer.host().weight.info == weight && held.key() == problem.key() &&
         held.variant() == problem.variant();
}

}  // namespace

Job LinearJobs::job(const WeightInfo& weight, const LinearProblem& problem) const {
  const auto make_workload = [device = device_, operands = operands_, weight, problem] {
    if (!*operands || !are_for(**operands, weight, problem)) {
      operands->reset();  // There may be no room for both.
      const LinearLayer layer({random_weight(weight, 1)}, problem.activation, problem.gated, problem.fp32);
      operands->emplace(*device, layer, cold_rotation_bytes(*device));
    }
    return std::make_unique<LinearWorkload>(**operands, problem.batch);
  };
  Job job{std::make_shared<LinearProblem>(problem), make_workload};
  const size_t bucket = bucket_index(problem.batch);
  for (const size_t beside : {bucket - 1, bucket + 1}) {
    if (beside >= batch_buckets.size()) continue;
    LinearProblem neighbour = problem;
    neighbour.batch = batch_buckets[beside];
    job.neighbours.push_back(neighbour.key());
  }
  return job;
}

}  // namespace nmgen
