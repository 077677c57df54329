// A small layer on an emulated device, with a database of its own.
#pragma once

#include "reference/random_weight.hpp"
#include "runtime/dispatcher.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/trials.hpp"
#include "tuner/linear/workload.hpp"

namespace nmgen {

struct SmallLayer {
  TemporaryFolder folder;
  std::filesystem::path user = folder / "user.db";
  std::string shipped;  ///< As text.
  emulator::EmulatedDevice device;
  LinearOperands operands{device, {{64, 512, DType::bf16, {2, 4}}}};
  LinearWorkload workload{operands, 4};
  const Problem& problem = workload.problem();
  std::vector<Candidate> candidates = problem.candidates(device.target());

  Trial verified(size_t index, double microseconds) const {
    return trial_of(problem, candidates.at(index), device.target(), microseconds);
  }

  /// As a new process would see it.
  PlanInfo resolved() { return Dispatcher(device, user, ShippedResults(shipped)).resolve(problem).info; }
};

}  // namespace nmgen
