#pragma once

#include "runtime/linear_layer.hpp"
#include "runtime/plan_table.hpp"

namespace nmgen {

/// A layer and its plans. It works in the thread's current CUDA context.
class PlannedLayer {
 public:
  PlannedLayer(PackedLayer host, const LinearOptions& options)
      : layer(std::move(host), options.activation, options.gated, fp32_products(options.exact_fp32, options.fast_fp32)),
        plans_(options.database) {}

  const LinearLayer layer;

  Dispatcher& dispatcher() const { return plans_.dispatcher(); }
  const ResolvedPlan& resolve(int64_t m);
  void prepare(int64_t max_m);
  void run(const LinearCall& call);
  void forget_plans() { plans_.forget(); }

 private:
  PlanTable<size_t> plans_;  ///< By bucket.
};

}  // namespace nmgen
