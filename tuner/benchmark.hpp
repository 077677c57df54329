#pragma once

#include <optional>

#include "runtime/dispatcher.hpp"
#include "tuner/floor.hpp"
#include "tuner/linear_workload.hpp"

namespace nmgen {

/// Times are in microseconds. A peer has none if its library is absent or does not take the problem.
struct Measurement {
  PlanInfo plan;
  Verdict verdict;
  double nmgen = 0;
  double serial = 0;  ///< The same kernels, with no launch overlapping the one before.
  double floor = 0;
  std::optional<double> cublas;
  std::optional<double> cusparselt;
};

/// Measures what the runtime would run, with no peer and no floor.
Measurement measure_alone(Dispatcher& dispatcher, const Workload& workload);

/// Measures what the runtime would run for one layer, beside its peers and the memory floor.
class LinearBenchmark {
 public:
  /// `rotation_bytes` is as for LinearOperands.
  LinearBenchmark(Device& device, const LinearLayer& layer, const FloorMeter& floor, int64_t rotation_bytes);

  Measurement measure(Dispatcher& dispatcher, int64_t m) const;

 private:
  LinearOperands operands_;
  int64_t rotation_bytes_;
  double floor_;
  std::shared_ptr<std::byte> dense_weight_;
};

}  // namespace nmgen
