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
  double nmgen = 0;       ///< On codes, where the layer takes them.
  double whole_call = 0;  ///< On x in the layer's dtype, and so with the kernels that quantise it.
  double serial = 0;      ///< The same kernels, with no launch overlapping the one before.
  double floor = 0;
  std::optional<double> cublas;       ///< In the layer's dtype, on the decoded weight.
  std::optional<double> cublas_8bit;  ///< On codes of the activations' type, if they are quantised.
  std::optional<double> cusparselt;   ///< On those codes too, or else as `cublas`.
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
  std::shared_ptr<std::byte> weight_codes_;  ///< Dense, and null unless activations are quantised.
};

}  // namespace nmgen
