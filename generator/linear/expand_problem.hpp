#pragma once

#include "formats/weight/packed_weight.hpp"
#include "generator/fixed_problem.hpp"

namespace nmgen {

struct ExpandLaunch : Call {
  const void* weights = nullptr;  ///< In the layout, and not gated.
  void* dense = nullptr;          ///< Row-major [n, k].
};

/// Writes a weight with its zeros, which the gradient of x needs. It takes an ExpandLaunch.
class ExpandProblem : public FixedProblem {
 public:
  explicit ExpandProblem(const WeightInfo& weight) : weight_(weight) {}

  std::string key() const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;

 private:
  WeightInfo weight_;
};

}  // namespace nmgen
