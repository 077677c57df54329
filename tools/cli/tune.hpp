// The commands that time kernels on the GPU.
#pragma once

#include "tools/cli/subject.hpp"
#include "tuner/search.hpp"
#include "tuner/shard.hpp"

namespace nmgen {

struct TuneOptions {
  ProblemOptions problems;
  int max_trials = SearchOptions().max_trials;
  double budget_seconds = 0;  ///< Zero for no limit.
  Shard shard;
};

struct BenchOptions : BenchChoice {
  ProblemOptions problems;
  bool tune = false;  ///< Tunes what is to be timed first.
  int max_trials = TuneOptions().max_trials;
};

void run_tune(const TuneOptions& options);
void run_bench(const BenchOptions& options);

}  // namespace nmgen
