#pragma once

#include "formats/weight/packed_weight.hpp"
#include "generator/linear/linear_problem.hpp"
#include "nmgen/linear.hpp"
#include "runtime/device.hpp"

namespace nmgen {

/// All of a Linear that is the same on every device. In device memory it is the weight's layout and then the bias.
class LinearLayer {
 public:
  explicit LinearLayer(PackedLayer layer, Activation activation = Activation::none, bool gated = false,
                       Fp32Products fp32 = Fp32Products::accurate);

  const PackedLayer& host() const { return host_; }
  LinearProblem problem(int64_t m) const;
  size_t device_bytes() const { return weight_bytes_ + host_.bias.bytes.size(); }
  void load(Device& device, void* weights) const;

  /// Checks a call, and puts it as a plan takes it.
  LinearLaunch bind(const LinearCall& call) const;

 private:
  PackedLayer host_;
  LinearProblem single_row_;
  size_t weight_bytes_;
};

}  // namespace nmgen
