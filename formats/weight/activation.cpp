#include "formats/weight/activation.hpp"

#include <array>
#include <cmath>
#include <numbers>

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

}  // namespace nmgen
