#pragma once

#include "reference/linear.hpp"
#include "runtime/plan.hpp"
#include "tuner/stopwatch.hpp"

namespace nmgen {

/// A problem with operands on the device: all that the search needs of an operation.
class Workload {
 public:
  virtual ~Workload() = default;

  virtual const Problem& problem() const = 0;

  /// It must not outlast the plan or the workload.
  virtual Contestant contestant(const Plan& plan) const = 0;

  /// Runs the plan, and compares every output with the reference.
  virtual Verdict check(const Plan& plan) const = 0;
};

}  // namespace nmgen
