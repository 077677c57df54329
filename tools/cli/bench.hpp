#pragma once

#include "tools/cli/tune.hpp"

namespace nmgen {

struct BenchOptions {
  ProblemOptions problems;
  bool tune = false;  ///< Tunes what is to be timed first.
  int max_trials = TuneOptions().max_trials;
  bool warm = false;
  bool verify = false;
  bool json = false;
};

void run_bench(const BenchOptions& options);

}  // namespace nmgen
