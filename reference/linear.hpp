// The float64 result that every linear kernel is checked against.
#pragma once

#include "formats/weight/activation.hpp"
#include "formats/weight/packed_weight.hpp"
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

struct Reference {
  DType dtype = DType::fp32;
  int64_t columns = 0;
  std::vector<double> values;      ///< [rows, columns]
  std::vector<double> bounds;      ///< How far each output may be from its value, by rounding alone.
  double norm_limit = 0;           ///< The relative error allowed in the Frobenius norm.
  bool has_rounded_terms = false;  ///< An output's error then follows the size of its terms, and not its own.
};

/// Multiplies exactly decoded weights by x, which it first quantises if the weight's quant says so.
Reference linear_reference(const PackedWeight& weight, const ReferenceInputs& inputs);

/// Checks `y`, whose rows lie `row_stride` elements apart, and whose row i should be the reference's `row_order[i]`.
Verdict compare(const Reference& reference, std::span<const int> row_order, std::span<const std::byte> y,
                int64_t row_stride);

}  // namespace nmgen
