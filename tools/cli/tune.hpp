#pragma once

#include "tools/cli/problems.hpp"
#include "tuner/search.hpp"
#include "tuner/shard.hpp"

namespace nmgen {

struct TuneOptions {
  ProblemOptions problems;
  int max_trials = SearchOptions().max_trials;
  double budget_seconds = 0;  ///< Zero for no limit.
  Shard shard;
};

void run_tune(const TuneOptions& options);

/// The same for the given layers, or for the graph if there are none, but it prints no winners.
void tune_quietly(const TuneOptions& options, std::span<const LayerKind> layers);

}  // namespace nmgen
