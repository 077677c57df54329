#include "compress/activations.hpp"

#include <limits>

#include "support/errors.hpp"

namespace nmgen {
namespace {

std::vector<int32_t> find_outliers(std::span<const float> x, int64_t k, int limit) {
  if (limit == 0) return {};
  std::vector<float> largest(k);
  for (int64_t first = 0; first < std::ssize(x); first += k) {
    for (int64_t column = 0; column < k; ++column) {
      largest[column] = std::max(largest[column], std::abs(x[first + column]));
    }
  }
  std::vector<int32_t> columns;
  for (int32_t column = 0; column < k; ++column) {
    if (largest[column] > outlier_threshold) columns.push_back(column);
  }
  std::ranges::stable_sort(columns, std::greater{}, [&](int32_t column) { return largest[column]; });
  columns.resize(std::min<size_t>(columns.size(), limit));
  std::ranges::sort(columns);
  return columns;
}

}  // namespace

QuantisedActivations quantise_activations(std::span<const float> x, int64_t k, const Quant& quant, float static_scale) {
  if (!quant.quantises_x()) fail("this quant leaves activations as they are");
  if (k < 1 || std::ssize(x) % k != 0) fail("x has {} values, which is not rows of {}", x.size(), k);
  const NumberFormat& format = *quant.activations;
  const int64_t row_bytes = format.row_bytes(k);
  QuantisedActivations result{
      std::vector<std::byte>(x.size() / k * row_bytes), {}, find_outliers(x, k, quant.outliers)};
  std::vector<float> token;
  for (int64_t first = 0; first < std::ssize(x); first += k) {
    token.assign(x.begin() + first, x.begin() + first + k);
    for (const int32_t column : result.outlier_columns) token[column] = 0;
    float largest = 0;
    for (const float value : token) largest = std::max(largest, std::abs(value));
    const float scale = quant.static_activations ? static_scale : largest / format.largest;
    result.scales.push_back(scale);
    if (scale == 0) continue;
    const float inverse = std::min(1 / scale, std::numeric_limits<float>::max());  // So that a zero stays one.
    for (float& value : token) value = std::clamp(value * inverse, -format.largest, format.largest);
    format.encode(token, &result.codes[first / k * row_bytes]);
  }
  return result;
}

}  // namespace nmgen
