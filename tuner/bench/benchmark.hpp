// Times what the runtime would run, beside NVIDIA's libraries and the floor that memory sets.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/device.hpp"
#include "runtime/dispatcher.hpp"
#include "tuner/linear/workload.hpp"

namespace nmgen {

/// Times kernels that only read a problem's least bytes, one after another with no overlap.
class FloorMeter {
 public:
  explicit FloorMeter(Device& device);

  /// The fastest of a few ways to read them.
  double microseconds(int64_t bytes, int64_t rotation_bytes) const;

 private:
  struct Reader {
    std::unique_ptr<Function> function;
    int loads_per_block;
  };

  Device& device_;
  std::vector<Reader> readers_;
};

/// Times are in microseconds, and each call follows a Spacer unless it says otherwise. A baseline has none if its
/// library is absent or does not take the problem.
struct Measurement {
  PlanInfo plan;
  Verdict verdict;
  double nmgen = 0;         ///< On codes, where the layer takes them.
  double whole_call = 0;    ///< On x in the layer's dtype, and so with the kernels that quantise it.
  double back_to_back = 0;  ///< With no Spacer.
  double serial = 0;        ///< Back to back, with no launch overlapping the one before.
  double floor = 0;
  std::optional<double> cublas;       ///< In the layer's dtype, on the decoded weight.
  std::optional<double> cublas_8bit;  ///< On codes of the activations' type, if they are quantised.
  std::optional<double> cublas_fp8;   ///< For w4a8-int8, since cuBLAS is faster on fp8 than on int8.
  std::optional<double>
      cusparselt;  ///< On the activations' codes and a 2:4 weight, or as `cublas` if the layer is 2:4.
};

/// Measures what the runtime would run, with no baseline and no floor.
Measurement measure_alone(Dispatcher& dispatcher, const Workload& workload);

/// Measures what the runtime would run for one layer, beside its baselines and the memory floor.
class LinearBenchmark {
 public:
  /// `rotation_bytes` is as for LinearOperands.
  LinearBenchmark(Device& device, const LinearSpec& spec, const FloorMeter& floor, int64_t rotation_bytes);

  Measurement measure(Dispatcher& dispatcher, int64_t m) const;

 private:
  LinearOperands operands_;
  Spacer spacer_;
  int64_t rotation_bytes_;
  double floor_;
  std::shared_ptr<std::byte> dense_weight_;

  // Dense matrices of 8-bit codes. Each is null unless its baseline runs.
  std::shared_ptr<std::byte> weight_codes_;
  std::shared_ptr<std::byte> fp8_codes_;
  std::shared_ptr<std::byte> two_of_four_codes_;
};

}  // namespace nmgen
