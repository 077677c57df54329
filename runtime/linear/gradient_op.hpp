// The way to the kernels of the input's gradient, for the Python package and the emulator alike.
#pragma once

#include "generator/linear/gradient.hpp"
#include "runtime/dispatcher.hpp"

namespace nmgen {

/// dx = dy W, where column i of dy belongs to row `first_row + i · row_step` of the layout.
struct GradientCall {
  const void* weights = nullptr;
  const void* dy = nullptr;  ///< [m, dy_columns]. Its rows start at multiples of 16 bytes, and zeros pad them to one.
  void* dx = nullptr;        ///< [m, k], aligned to 16 bytes.
  int64_t m = 0;
  int64_t dy_columns = 0;
  int64_t dy_stride = 0;
  int64_t first_row = 0;  ///< The first of a strip of 16, or with a step of 2, the second too.
  int row_step = 1;
  Stream stream = nullptr;
};

/// Checks a call, and puts it as a plan takes it.
GradientLaunch bind(const WeightInfo& weight, const GradientCall& call);

/// The plans of all layers of one kind. It holds no weight.
class GradientOp {
 public:
  explicit GradientOp(const WeightInfo& weight, std::filesystem::path database = {})
      : weight_(weight), plans_(std::move(database)) {}

  /// `gated` adds the problems of a gate and its up projection.
  void prepare(Device& device, int64_t max_m, bool gated);
  void run(Device& device, const GradientCall& call);

 private:
  WeightInfo weight_;
  PlanTable<std::pair<GradientRows, size_t>> plans_;  ///< By rows and bucket.
};

}  // namespace nmgen
