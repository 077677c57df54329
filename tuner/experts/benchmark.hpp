// Times a whole layer of experts as the runtime would run it, and each of its projections alone.
#pragma once

#include "tuner/bench/benchmark.hpp"
#include "tuner/experts/workload.hpp"

namespace nmgen {

struct ProjectionMeasurement {
  PlanInfo plan;
  double error = 0;
  double microseconds = 0;
};

/// Times are in microseconds, and each call follows a Spacer unless it says otherwise.
struct ExpertsMeasurement {
  std::array<ProjectionMeasurement, 2> projections;
  double nmgen = 0;
  double back_to_back = 0;
  double floor = 0;  ///< For reading the experts that uniform routes use, on average.
};

class ExpertsBenchmark {
 public:
  /// `rotation_bytes` is as for GroupedOperands.
  ExpertsBenchmark(Dispatcher& dispatcher, const ExpertsSpec& spec, const std::filesystem::path& database,
                   int64_t rotation_bytes);

  /// Throws if a projection's result is wrong.
  ExpertsMeasurement measure(int64_t m, Routing routing);

 private:
  Device& device_;
  ExpertsOp op_;
  std::array<GroupedOperands, 2> operands_;
  Spacer spacer_;
  FloorMeter floor_;
};

}  // namespace nmgen
