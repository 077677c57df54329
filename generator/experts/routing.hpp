// The kernels before and after the projections, which have nothing to tune.
#pragma once

#include "generator/experts/problem.hpp"

namespace nmgen {

struct SortLaunch : Call {
  kernels::SortArguments arguments;
};

/// Its step takes a SortLaunch.
class SortProblem : public FixedProblem {
 public:
  explicit SortProblem(int experts) : experts_(experts) {}

  std::string key() const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;

 private:
  int experts_;
};

struct CombineLaunch : Call {
  kernels::CombineArguments arguments;
};

/// The weighted sum. Its step takes a CombineLaunch.
class CombineProblem : public FixedProblem {
 public:
  CombineProblem(const ExpertsSpec& spec, bool is_sorted) : spec_(spec), is_sorted_(is_sorted) {}

  std::string key() const override;
  Recipe recipe(const Candidate& candidate, const Target& target) const override;

 private:
  ExpertsSpec spec_;
  bool is_sorted_;
};

}  // namespace nmgen
