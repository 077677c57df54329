// The way to the kernel that writes trained values to a layout, for the Python package and the emulator alike.
#pragma once

#include "generator/linear/scatter.hpp"
#include "runtime/dispatcher.hpp"

namespace nmgen {

class ScatterOp {
 public:
  explicit ScatterOp(ScatterProblem problem, std::filesystem::path database = {})
      : problem_(std::move(problem)), plans_(std::move(database)) {}

  /// There is at least one piece.
  void run(Device& device, const kernels::ScatterArguments& call, Stream stream = nullptr) {
    require_present(call.values, problem_.piece * size_of(problem_.values_dtype), "values");
    require_present(call.slots, problem_.has_wide_slots ? 8 : 4, "slots");
    require_present(call.layout, problem_.piece * size_of(problem_.dtype), "layout");
    plans_.resolve(device, 0, [&] { return problem_; }).plan.run(ScatterLaunch{{stream}, call});
  }

 private:
  ScatterProblem problem_;
  PlanTable<int> plans_;
};

}  // namespace nmgen
