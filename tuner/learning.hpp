// Learns a GPU's cost weights from its trials of linear layers.
#pragma once

#include <optional>

#include "cache/database.hpp"
#include "generator/target.hpp"

namespace nmgen {

/// A regret is how much slower a model's first choice is than the fastest candidate that was timed, in the geometric
/// mean over problems: 0.05 is 5%.
struct Lesson {
  int64_t trials = 0;
  int64_t shapes = 0;
  double estimated_regret = 0;  ///< Of the families' own estimates.
  double learnt_regret = 0;     ///< For each shape, of weights that were fitted without it.

  bool is_kept() const { return learnt_regret < estimated_regret; }
};

/// Stores the weights if they choose better than the families' estimates, and otherwise removes any earlier ones. Does
/// nothing if too few shapes were timed to tell.
std::optional<Lesson> learn_cost_weights(Database& database, const Target& target);

}  // namespace nmgen
