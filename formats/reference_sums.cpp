#include "formats/reference_sums.hpp"

#include <algorithm>
#include <cmath>

#include "formats/activation_quant.hpp"

namespace nmgen {
namespace {

/// What an fp32 sum may lose in any order, relative to the Cauchy-Schwarz bound on its terms.
constexpr double summation_slack = 0x1p-19;

double euclidean_norm(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

std::vector<double> squares_of(std::span<const double> values) {
  std::vector<double> squares(values.begin(), values.end());
  for (double& value : squares) value *= value;
  return squares;
}

}  // namespace

bool may_round_weights(const WeightInfo& info) {
  return info.quant.activations == Number::none && info.quant.group > 0;
}

Panels::Panels(std::span<const double> matrix, int64_t rows)
    : rows_(rows), width_(rows == 0 ? 0 : std::ssize(matrix) / rows), panels_(ceil_div(rows, lanes) * width_) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < width_; ++column) {
      panels_[row / lanes * width_ + column][row % lanes] = matrix[row * width_ + column];
    }
  }
}

std::vector<double> Panels::multiply(std::span<const int64_t> columns, std::span<const double> values) const {
  std::vector<double> results(round_up(rows_, lanes));
  for (int64_t first_row = 0; first_row < rows_; first_row += lanes) {
    const Lanes* panel = panels_.data() + first_row / lanes * width_;
    Lanes sums{};
    for (size_t i = 0; i < values.size(); ++i) {
      const double value = values[i];
      const Lanes& column = panel[columns[i]];
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane) sums[lane] += value * column[lane];
    }
    std::ranges::copy(sums, &results[first_row]);
  }
  results.resize(rows_);
  return results;
}

ReferenceSums::ReferenceSums(const PackedWeight& weight, std::span<const float> x, int64_t rows, bool splits_fp32)
    : info_(weight.info), splits_fp32_(splits_fp32) {
  const Quant& quant = info_.quant;
  const int64_t k = info_.k;
  std::vector<double> values(x.begin(), x.end());
  std::vector<double> outliers(quant.outliers > 0 ? x.size() : 0);
  if (quant.activations != Number::none && rows > 0) {
    const QuantisedActivations quantised = quantise_activations(x, k, quant, input_scale_of(weight));
    for (int64_t i = 0; i < rows * k; ++i) {
      values[i] = double{code_value(quant.activations, quantised.codes[i])} * quantised.scales[i / k];
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (const int32_t column : quantised.outlier_columns) outliers[row * k + column] = x[row * k + column];
    }
  }
  x_ = Panels(values, rows);
  if (quant.outliers > 0) outliers_ = Panels(outliers, rows);
  if (quant.activations == Number::fp8 || splits_fp32) squares_ = Panels(squares_of(values), rows);
  for (size_t i = 0; i < outliers.size(); ++i) values[i] += outliers[i];
  for (int64_t row = 0; row < rows; ++row) norms_.push_back(euclidean_norm(std::span(values).subspan(row * k, k)));
}

std::vector<Estimate> ReferenceSums::multiply(const DecodedRow& weights, double bias) const {
  const double weight_norm = euclidean_norm(weights.values);
  std::vector<Estimate> sums;
  sums.reserve(norms_.size());
  for (const double sum : x_.multiply(weights.columns, weights.values)) {
    sums.push_back({sum, summation_slack * (weight_norm * norms_[sums.size()] + std::abs(bias))});
  }
  if (may_round_weights(info_)) allow_rounded_weights(weights, sums);
  if (info_.quant.activations == Number::fp8) allow_short_fp8_sums(weights, sums);
  if (splits_fp32_) allow_split_products(weights, sums);
  const std::vector<double> outlier_sums = outliers_.multiply(weights.columns, weights.values);
  for (size_t row = 0; row < outlier_sums.size(); ++row) sums[row].value += outlier_sums[row];
  for (Estimate& sum : sums) sum.value += bias;
  return sums;
}

/// A kernel rounds all of a row's weights or none, so the difference that it makes is known exactly.
void ReferenceSums::allow_rounded_weights(const DecodedRow& weights, std::span<Estimate> sums) const {
  std::vector<double> changes(weights.values.begin(), weights.values.end());
  with_element(info_.dtype, [&]<class Element>(Element) {
    for (double& value : changes) value -= Element::to_float(Element::from_float(static_cast<float>(value)));
  });
  const std::vector<double> differences = x_.multiply(weights.columns, changes);
  for (size_t row = 0; row < sums.size(); ++row) sums[row].slack += std::abs(differences[row]);
}

/// As three products in bf16, a term loses at most 2⁻¹⁵ of itself, which is also seven deviations of that loss.
void ReferenceSums::allow_split_products(const DecodedRow& weights, std::span<Estimate> sums) const {
  const std::vector<double> squares = squares_.multiply(weights.columns, squares_of(weights.values));
  for (size_t row = 0; row < sums.size(); ++row) sums[row].slack += 0x1p-15 * std::sqrt(squares[row]);
}

/// Hopper cuts each product to 13 bits below the leading one of the sum so far, and kernels promote that sum after 128
/// products. The cuts are towards zero, so they cancel as the products' signs do: what remains is a random walk, of
/// which this allows about seven deviations, and a drift where one sign outnumbers the other.
void ReferenceSums::allow_short_fp8_sums(const DecodedRow& weights, std::span<Estimate> sums) const {
  constexpr size_t longest_run = 128;
  const double step = 0x1p-13 * std::sqrt(static_cast<double>(std::min(weights.values.size(), longest_run)));
  const std::vector<double> squares = squares_.multiply(weights.columns, squares_of(weights.values));
  for (size_t row = 0; row < sums.size(); ++row) {
    sums[row].slack += 3 * step * (std::sqrt(squares[row]) + std::abs(sums[row].value));
  }
}

}  // namespace nmgen
