// A linear family on segments of one size: the host's side of templates/experts/grouped.cuh and warpgroup.cuh.
#pragma once

#include "generator/experts/problem.hpp"
#include "generator/linear/family.hpp"

namespace nmgen {

using GroupedProductLaunch = std::function<void(const kernels::GroupedArguments&, const Launcher&)>;

/// It must not outlast the problem.
class GroupedFamily {
 public:
  GroupedFamily(const LinearFamily& linear, const GroupedProblem& problem, int token_tile);

  std::string_view name;

  /// The linear family's, always with a `token_tile`.
  std::vector<Axis> axes(const GroupedProblem& problem, const Target& target) const;

  std::optional<Design> design(const Target& target, const Tiling& tiling) const;

  /// `activation` is as for `product_code`.
  Instantiation code(const Design& design, std::string_view activation) const;

  GroupedProductLaunch launch(const Design& design, const Tiling& tiling, const Target& target) const;

 private:
  int64_t row_tiles(const Design& design) const;

  const LinearFamily* linear_;
  const GroupedProblem* problem_;
  int tokens_;
  int panel_;

  /// What the linear family is asked about: one tile of tokens, by a weight as tall as all the segments' together.
  LinearProblem tall_;
  double share_of_tall_;  ///< That the segments fill, on average.
};

/// Each linear family, with each size of segment that suits the problem.
std::vector<GroupedFamily> grouped_families(const GroupedProblem& problem);

}  // namespace nmgen
