// The one way to a linear kernel, for the public classes, the Python package and the emulator alike.
#pragma once

#include "generator/linear/problem.hpp"
#include "nmgen/linear.hpp"
#include "runtime/dispatcher.hpp"

namespace nmgen {

/// Checks a call, and puts it as a plan takes it.
LinearLaunch bind(const LinearSpec& spec, const LinearCall& call);

/// The plans of all layers of one kind. It holds no weight.
class LinearOp {
 public:
  explicit LinearOp(const LinearSpec& spec, std::filesystem::path database = {})
      : layout_(Layout::of(spec)), plans_(std::move(database)) {}

  const Layout& layout() const { return *layout_; }
  LinearProblem problem(int64_t m) const { return {layout_, m}; }
  size_t workspace_bytes(int64_t m) const;

  const ResolvedPlan& resolve(Device& device, int64_t m);
  void prepare(Device& device, int64_t max_m);
  void run(Device& device, const LinearCall& call);

  /// The plan of ExpandProblem.
  const Plan& expansion(Device& device);

  void forget_plans(Device& device) { plans_.forget(device); }

 private:
  std::shared_ptr<const Layout> layout_;
  PlanTable<size_t> plans_;  ///< By bucket, and the expansion after the last.
};

/// All that a Linear is. In device memory it is the weight's layout and then the bias.
struct LinearLayer {
  explicit LinearLayer(PackedLayer layer, const LinearOptions& options = {})
      : host(std::move(layer)), op(LinearSpec::of(host.weight.info, options), options.database) {}

  const PackedLayer host;
  LinearOp op;

  size_t device_bytes() const { return op.layout().bytes() + host.bias.bytes.size(); }
  void load(Device& device, void* weights) const;

  /// Gives a call that has no bias the layer's own.
  LinearCall with_bias(LinearCall call) const;
};

}  // namespace nmgen
