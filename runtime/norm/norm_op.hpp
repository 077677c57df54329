// The one way to a norm's kernel.
#pragma once

#include "generator/norm/problem.hpp"
#include "runtime/dispatcher.hpp"

namespace nmgen {

class NormOp {
 public:
  explicit NormOp(const NormOptions& options) : problem_(options), plans_(options.database) {}

  const Plan& plan(Device& device);
  void run(Device& device, const NormCall& call);

 private:
  NormProblem problem_;
  PlanTable<int> plans_;  ///< One serves every m.
};

}  // namespace nmgen
