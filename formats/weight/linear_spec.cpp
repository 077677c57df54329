#include "formats/weight/linear_spec.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <numbers>

#include "nmgen/linear.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr std::array<std::string_view, 5> names = {"none", "relu", "gelu", "gelu_tanh", "silu"};

}  // namespace

std::string_view name_of(Activation activation) { return names.at(static_cast<size_t>(activation)); }

Activation parse_activation(std::string_view text) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (text == names[i]) return static_cast<Activation>(i);
  }
  fail("'{}' is not an activation: use none, relu, gelu, gelu_tanh or silu", text);
}

double activate(Activation activation, double value) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return value < 0 ? 0 : value;
    case Activation::gelu:
      return value / 2 * std::erfc(-value / std::numbers::sqrt2);
    case Activation::gelu_tanh:
      return value / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (value + 0.044715 * value * value * value)));
    case Activation::silu:
      return value / (1 + std::exp(-value));
  }
  return value;
}

bool takes_static_fp8(const WeightInfo& weight) {
  return weight.quant.activations == numbers::fp8 && weight.quant.static_activations && weight.quant.outliers == 0;
}

LinearSpec LinearSpec::of(const WeightInfo& weight, const LinearOptions& options) {
  return {weight, options.activation, options.gated, fp32_products(options.exact_fp32, options.fast_fp32),
          options.writes_codes};
}

std::string LinearSpec::key_fields(int64_t m) const {
  std::string key = fmt::format("n={} k={} m={} pattern={} dtype={}", weight.n, weight.k, m, weight.pattern.text(),
                                name_of(weight.dtype));
  if (!weight.quant.is_none()) key += " quant=" + weight.quant.text(weight.dtype);
  if (gated) key += " gated=1";
  if (weight.permuted) key += " permuted=1";
  if (multiplies(Fp32Products::exact)) key += " exact=1";
  if (multiplies(Fp32Products::fast)) key += " fast=1";
  return key;
}

LinearSpec LinearSpec::parse(std::string_view key) {
  const auto has = [&](std::string_view flag) { return key_number(key, flag) == 1; };
  WeightInfo weight{key_number(key, "n"), key_number(key, "k"), parse_dtype(key_field(key, "dtype")),
                    Pattern::parse(key_field(key, "pattern"))};
  if (const auto quant = key_field(key, "quant"); !quant.empty()) weight.quant = Quant::parse(quant, weight.dtype);
  weight.permuted = has("permuted");
  return {weight, Activation::none, has("gated"), fp32_products(has("exact"), has("fast"))};
}

void LinearSpec::require_valid() const {
  require_valid_shape(weight);
  if (gated && weight.n % 2 != 0) {
    fail("a gated weight holds the gate's rows and as many for the up projection, but this one has {}", weight.n);
  }
}

std::string_view key_field(std::string_view key, std::string_view name) {
  const size_t start = key.find(fmt::format(" {}=", name));
  if (start == std::string_view::npos) return {};
  key.remove_prefix(start + name.size() + 2);
  return key.substr(0, key.find(' '));
}

int64_t key_number(std::string_view key, std::string_view name) {
  const std::string_view digits = key_field(key, name);
  int64_t number = 0;
  std::from_chars(digits.begin(), digits.end(), number);
  return number;
}

}  // namespace nmgen
