#include "formats/reference.hpp"

#include <algorithm>
#include <cmath>

#include "formats/activation.hpp"
#include "formats/errors.hpp"
#include "formats/estimate.hpp"
#include "formats/parallel.hpp"
#include "formats/permutation.hpp"
#include "formats/precision.hpp"
#include "formats/reference_sums.hpp"

namespace nmgen {
namespace {

Estimate activated(Activation activation, const Estimate& input) {
  const double value = activate(activation, input.value);
  if (activation == Activation::none || activation == Activation::relu) return {value, input.slack};
  constexpr double steepest_slope = 1.2;
  const double fast_math_error = 4e-6 * std::abs(value) + 1e-6 * std::abs(input.value);
  return {value, steepest_slope * input.slack + fast_math_error};
}

double norm_limit(const WeightInfo& info, bool has_three_products) {
  if (info.quant.activations == Number::fp8) return fp8_norm_limit;
  if (info.dtype != DType::fp32 || has_three_products) return precision_of(info.dtype).norm_limit;
  // The error of any sum in fp32 grows with the root of its length, and past this k it takes up the limit.
  constexpr double longest_k = 1 << 15;
  return accurate_fp32_norm_limit * std::sqrt(std::max(1.0, static_cast<double>(info.k) / longest_k));
}

/// The number of rows of x, once every operand's size agrees with it.
int64_t checked_rows(const WeightInfo& info, const ReferenceInputs& inputs, int64_t columns) {
  if (inputs.gated && info.n % 2 != 0) fail("a gate and up pair has an even number of rows, not {}", info.n);
  const int64_t rows = info.k == 0 ? 0 : std::ssize(inputs.x) / info.k;
  if (std::ssize(inputs.x) != rows * info.k) fail("x has {} values, which is not rows of {}", inputs.x.size(), info.k);
  if (!inputs.bias.empty() && std::ssize(inputs.bias) != info.n) {
    fail("the bias has {} values, not {}", inputs.bias.size(), info.n);
  }
  if (!inputs.residual.empty() && std::ssize(inputs.residual) != rows * columns) {
    fail("the residual has {} values, not {}x{}", inputs.residual.size(), rows, columns);
  }
  return rows;
}

}  // namespace

Reference linear_reference(const PackedWeight& weight, const ReferenceInputs& inputs) {
  const WeightInfo& info = weight.info;
  const int64_t columns = inputs.gated ? info.n / 2 : info.n;
  const int64_t rows = checked_rows(info, inputs, columns);
  const bool splits_fp32 = info.dtype == DType::fp32 && info.quant.is_none() && inputs.fp32 == Fp32Products::fast;
  std::vector<float> x_in_stored_order(inputs.x.size());
  for (int64_t first = 0; first < rows * info.k; first += info.k) {
    for (int64_t i = 0; i < info.k; ++i) x_in_stored_order[first + i] = inputs.x[first + callers_column(weight, i)];
  }
  const ReferenceSums x(weight, x_in_stored_order, rows, splits_fp32);
  const Precision precision = precision_of(info.dtype);

  Reference reference{info.dtype, columns, std::vector<double>(rows * columns), std::vector<double>(rows * columns)};
  reference.norm_limit = norm_limit(info, splits_fp32);
  reference.has_rounded_terms =
      info.quant.activations == Number::fp8 || may_round_weights(info) || info.dtype == DType::fp32;
  parallel_runs(columns, 32, [&](int64_t first_column, int64_t end_column) {
    RowDecoder decoder(weight);
    const auto project = [&](int64_t weight_row) {
      return x.multiply(decoder.decode(weight_row), inputs.bias.empty() ? 0 : inputs.bias[weight_row]);
    };
    for (int64_t column = first_column; column < end_column; ++column) {
      const std::vector<Estimate> sums = project(column);
      const std::vector<Estimate> up = inputs.gated ? project(columns + column) : std::vector<Estimate>{};
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t index = row * columns + column;
        Estimate output = activated(inputs.activation, sums[row]);
        if (inputs.gated) output = output * up[row];
        if (!inputs.residual.empty()) output.value += inputs.residual[index];
        reference.values[index] = output.value;
        reference.bounds[index] = precision.ulp * std::abs(output.value) + precision.subnormal + output.slack;
      }
    }
  });
  return reference;
}

}  // namespace nmgen
