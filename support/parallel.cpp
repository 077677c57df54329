#include "support/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include <sched.h>

#include "support/integers.hpp"

namespace nmgen {
namespace {

thread_local bool inside_parallel_for = false;

}  // namespace

int core_count() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  if (count <= 1 || inside_parallel_for) {
    for (int64_t i = 0; i < count; ++i) work(i);
    return;
  }
  std::atomic<int64_t> next = 0;
  std::mutex failure_mutex;
  std::exception_ptr failure;
  int64_t failed_at = count;
  const auto take_work = [&] {
    inside_parallel_for = true;
    for (int64_t i = next++; i < count; i = next++) {
      try {
        work(i);
      } catch (...) {
        next = count;  // Every lower i has been taken already.
        const std::lock_guard lock(failure_mutex);
        if (i < failed_at) {
          failed_at = i;
          failure = std::current_exception();
        }
      }
    }
    inside_parallel_for = false;
  };
  {
    // Threads start afresh for each call, because a pool would not survive a fork of the caller's process.
    std::vector<std::jthread> threads(std::min<int64_t>(count, core_count()) - 1);
    for (std::jthread& thread : threads) thread = std::jthread(take_work);
    take_work();
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_runs(int64_t count, int64_t run_length, const std::function<void(int64_t, int64_t)>& work) {
  parallel_for(ceil_div(count, run_length),
               [&](int64_t run) { work(run * run_length, std::min(count, (run + 1) * run_length)); });
}

}  // namespace nmgen
