#include "formats/rounding.hpp"

#include <cmath>

namespace nmgen {
namespace {

/// QServe's protective range: a group's step is then at most 16, so that rounding to it never passes 127.
constexpr double protective_range = 119;

/// Rounds up, so that no weight is clipped and no scale underflows. Weights that are all zero get 1.
float stored_scale(double scale, DType dtype) {
  if (scale == 0) return 1;
  return with_element(dtype, [&]<class Element>(Element) {
    const auto bits = Element::from_float(static_cast<float>(scale));
    return Element::to_float(Element::to_float(bits) < scale ? bits + 1 : bits);
  });
}

/// The code of zero, when code `lowest` is to stand for the bottom of the range.
int zero_point_for(const ValueRange& range, double step, CodeRange codes) {
  return std::min(codes.highest, codes.lowest + nearest_integer(static_cast<float>(-range.lowest / step)));
}

Scaling one_level(const Quant& quant, const ValueRange& range) {
  const double lowest = range.lowest;
  const double highest = range.highest;
  if (quant.zero_points) {
    const CodeRange codes = Scaling{}.allowed_codes(quant);
    const float scale = stored_scale((highest - lowest) / (codes.highest - codes.lowest), quant.scale_dtype);
    return {scale, zero_point_for(range, scale, codes)};
  }
  // With 4 bits the one extra negative code is worth having.
  if (quant.weights == Number::int4) return {stored_scale(std::max(highest / 7, lowest / -8), quant.scale_dtype)};
  return {stored_scale(range.largest_magnitude() / (quant.weights == Number::fp8 ? 448.0 : 127.0), quant.scale_dtype)};
}

Scaling int8_group(const ValueRange& range, float row_scale) {
  const double step = std::max(1.0, std::ceil((double{range.highest} - range.lowest) / row_scale / 15));
  return {row_scale, zero_point_for(range, step * row_scale, {-8, 7}), static_cast<float>(step)};
}

Scaling fp8_group(const ValueRange& range, float row_scale) {
  const float largest = range.largest_magnitude() / row_scale;
  const uint8_t bits = Fp8::from_float(largest / 7);
  const bool clips = largest > 7.5F * Fp8::to_float(bits);  // Only subnormals lie that far apart.
  return {row_scale, 0, Fp8::to_float(clips ? bits + 1 : bits)};
}

/// Operands in fp8 are not evenly spaced, so the nearer of two neighbours has to be tried.
int nearest_of_two(const Quant& quant, const Scaling& scaling, double operand) {
  if (scaling.group_scale == 0) return 0;
  const int below = static_cast<int>(std::min(std::abs(operand) / scaling.group_scale, 6.0));
  const bool is_above = 2 * std::abs(operand) > scaling.operand(quant, below) + scaling.operand(quant, below + 1);
  const int magnitude = is_above ? below + 1 : below;
  return operand < 0 ? -magnitude : magnitude;
}

}  // namespace

void choose_scalings(const Quant& quant, std::span<const ValueRange> ranges, std::span<Scaling> scalings) {
  if (!quant.has_two_levels()) {
    std::ranges::transform(ranges, scalings.begin(), [&](const ValueRange& range) { return one_level(quant, range); });
    return;
  }
  ValueRange row;
  for (const ValueRange& range : ranges) row.include(range);
  const bool is_fp8 = quant.activations == Number::fp8;
  // The row's largest weight takes the largest fp8 number, which leaves the most room below it for small groups.
  const float scale = stored_scale(row.largest_magnitude() / (is_fp8 ? 448 : protective_range), quant.scale_dtype);
  std::ranges::transform(ranges, scalings.begin(), [&](const ValueRange& range) {
    return is_fp8 ? fp8_group(range, scale) : int8_group(range, scale);
  });
}

int nearest_code(const Quant& quant, const Scaling& scaling, CodeRange allowed, double value, double limit) {
  const double operand = value / scaling.scale;
  if (quant.weights == Number::fp8) {
    uint8_t bits = Fp8::from_float(static_cast<float>(operand));
    while (std::abs(scaling.decode(quant, bits)) > limit) --bits;
    return static_cast<int8_t>(without_negative_zero(bits));
  }
  int code = quant.activations == Number::fp8
                 ? nearest_of_two(quant, scaling, operand)
                 : scaling.zero_point + nearest_integer(static_cast<float>(operand) / scaling.group_scale);
  code = std::clamp(code, allowed.lowest, allowed.highest);
  while (std::abs(scaling.decode(quant, code)) > limit) code += value < 0 ? 1 : -1;
  return code;
}

}  // namespace nmgen
