// The float64 result that every linear kernel is checked against.
#pragma once

#include <functional>

#include "formats/weight/linear_spec.hpp"
#include "reference/verdict.hpp"

namespace nmgen {

/// y = activation(x Wᵀ + bias) + residual. When `gated`, W and bias hold the gate's rows and then the up projection's,
/// and y = activation(gate) · up + residual has n / 2 columns.
struct ReferenceInputs {
  std::span<const float> x;         ///< [rows, k]
  std::span<const float> bias;      ///< [n], or empty.
  std::span<const float> residual;  ///< The shape of y, or empty.
  Activation activation = Activation::none;
  bool gated = false;
  Fp32Products fp32 = Fp32Products::accurate;
};

/// Multiplies exactly decoded weights by x, which it first quantises if the weight's quant says so.
Reference linear_reference(const PackedWeight& weight, const ReferenceInputs& inputs);

/// Makes an output of a sum with its bias, and of the up projection's if the layer is gated.
using Finish = std::function<Estimate(const Estimate& sum, const Estimate* up)>;

/// The same, with `finish` in place of the activation and the gate.
Reference linear_reference(const PackedWeight& weight, const ReferenceInputs& inputs, const Finish& finish);

Estimate activated(Activation activation, const Estimate& input);

}  // namespace nmgen
