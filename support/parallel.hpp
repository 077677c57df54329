// Long jobs: their threads, and their progress.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace nmgen {

/// Calls `work(i)` for every i below `count`, on all cores that the process may use, each taking the next i when it is
/// free. If some calls throw, rethrows the exception of the lowest i. A call from inside `work` runs on its own thread.
void parallel_for(int64_t count, const std::function<void(int64_t)>& work);

/// Cuts the numbers below `count` into runs of `run_length`, and calls `work(first, end)` for each in the same way.
void parallel_runs(int64_t count, int64_t run_length, const std::function<void(int64_t, int64_t)>& work);

/// The number of cores that the process may use.
int core_count();

/// Hears how far each stage of a long job has come, on the thread that started the job. May be empty.
using Progress = std::function<void(std::string_view stage, int64_t done, int64_t total)>;

/// Counts the steps of one stage, and reports them.
struct StepCounter {
  const Progress& progress;
  std::string_view stage;
  int64_t total;
  int64_t done = 0;

  void advance(int64_t steps = 1) {
    if (progress) progress(stage, done += steps, total);
  }
};

}  // namespace nmgen
