#include "formats/reference.hpp"

#include <array>
#include <cmath>

#include "formats/activation.hpp"
#include "formats/errors.hpp"
#include "formats/estimate.hpp"
#include "formats/parallel.hpp"
#include "formats/positions.hpp"
#include "formats/precision.hpp"

namespace nmgen {
namespace {

/// What an fp32 sum may lose in any order, relative to the Cauchy-Schwarz bound on its terms.
constexpr double summation_slack = 0x1p-19;

/// Rows of x are multiplied this many at a time: as many sums as the vector registers hold.
constexpr int lanes = 16;
using Lanes = std::array<double, lanes>;

Estimate activated(Activation activation, const Estimate& input) {
  const double value = activate(activation, input.value);
  if (activation == Activation::none || activation == Activation::relu) return {value, input.slack};
  constexpr double steepest_slope = 1.2;
  const double fast_math_error = 4e-6 * std::abs(value) + 1e-6 * std::abs(input.value);
  return {value, steepest_slope * input.slack + fast_math_error};
}

double euclidean_norm(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

/// x transposed in panels of `lanes` rows, with zeros in the columns that a short last group can name.
class Panels {
 public:
  Panels(std::span<const float> x, int64_t rows, const WeightInfo& info)
      : width_(info.groups_per_row() * info.pattern.group * info.pattern.grain_columns),
        panels_(ceil_div(rows, lanes) * width_),
        norms_(rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const auto values = x.subspan(row * info.k, info.k);
      for (int64_t column = 0; column < info.k; ++column) {
        panels_[row / lanes * width_ + column][row % lanes] = values[column];
      }
      norms_[row] = euclidean_norm(values);
    }
  }

  /// One sparse row of W times every row of x, plus its bias.
  std::vector<Estimate> multiply(std::span<const float> weights, std::span<const int64_t> columns, double bias) const {
    const double weight_norm = euclidean_norm(weights);
    std::vector<Estimate> results(norms_.size());
    Lanes sums{};
    for (int64_t row = 0; row < std::ssize(results); ++row) {
      if (row % lanes == 0) sums = dot(weights, columns, panels_.data() + row / lanes * width_);
      results[row] = {sums[row % lanes] + bias, summation_slack * (weight_norm * norms_[row] + std::abs(bias))};
    }
    return results;
  }

 private:
  static Lanes dot(std::span<const float> weights, std::span<const int64_t> columns, const Lanes* panel) {
    Lanes sums{};
    for (size_t i = 0; i < weights.size(); ++i) {
      const double weight = weights[i];
      const Lanes& x = panel[columns[i]];
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane) sums[lane] += weight * x[lane];
    }
    return sums;
  }

  int64_t width_;
  std::vector<Lanes> panels_;
  std::vector<double> norms_;
};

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
  const Panels x(inputs.x, rows, info);
  const Precision precision = precision_of(info.dtype);

  Reference reference{info.dtype, columns, std::vector<double>(rows * columns), std::vector<double>(rows * columns)};
  parallel_runs(columns, 32, [&](int64_t first_column, int64_t end_column) {
    ColumnReader reader(weight);
    const auto project = [&](int64_t weight_row) {
      const auto bytes = weight.values.bytes.subspan(weight_row * info.value_row_bytes(), info.value_row_bytes());
      const double bias = inputs.bias.empty() ? 0 : inputs.bias[weight_row];
      return x.multiply(to_floats(bytes, info.dtype), reader.columns(weight_row), bias);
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
