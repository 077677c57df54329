// Runs a job that is a function of one index, with a thread for each.
#pragma once

#include "ptx/thread.cuh"

namespace kernels {

template <class Config, class Job>
void for_each(const Job& job) {
  using Index = decltype(job.count);
  const Index index = Index{ptx::block_index()} * Config::threads + ptx::thread_index();
  if (index < job.count) job(index);
}

}  // namespace kernels
