// The first steps of a linear plan. They align, pad, permute and quantise x into the workspace, and then spread or
// transpose it.
#pragma once

#include "generator/linear/linear_problem.hpp"
#include "generator/linear/staging_space.hpp"
#include "generator/linear/weight_layout.hpp"

namespace nmgen {

/// How x reaches the product of one weight, for a family that does or does not use the tensor cores.
class Staging {
 public:
  Staging(const LinearProblem& problem, bool for_tensor_cores);

  /// Those that a call does not need launch nothing.
  std::vector<Step> steps(bool overlap) const;

  /// The call's arguments as the product sees them. Throws if they need a workspace that the call lacks.
  kernels::LinearArguments product_arguments(const LinearLaunch& call) const;

 private:
  enum class Work { none, copy, quantise, arrange };

  /// What must be done to x before it can be arranged or multiplied.
  Work work_for(const LinearLaunch& call) const;
  kernels::LinearArguments staged_arguments(const LinearLaunch& call) const;
  kernels::StagingArguments arranging_arguments(const LinearLaunch& call) const;
  void require_workspace(const LinearLaunch& call, Work work) const;

  WeightInfo weight_;
  int split_parts_;
  StagingSpace space_;
  XForm form_;
  bool needs_aligned_x_;
  bool permutes_;
};

}  // namespace nmgen
