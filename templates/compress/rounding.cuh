// How quantising chooses scales and codes, on the host and in kernels alike.
//
// No inexact product feeds a sum here, so a compiler that fuses the two changes no bit. Divisions round correctly.
#pragma once

#include "numbers/code_scaling.cuh"

namespace kernels::codecs {

/// QServe's protective range: a group's step is then at most 16, so that rounding to it never passes 127.
constexpr double protective_range = 119;

/// Rounds up, so that no weight is clipped and no scale underflows. Weights that are all zero get 1.
template <class Quant>
float stored_scale(double scale, const Quant& quant) {
  if (scale == 0) return 1;
  const auto format = quant.scale_format;
  const u32 bits = format->from_float(static_cast<float>(scale));
  return format->to_float(format->to_float(bits) < scale ? bits + 1 : bits);
}

/// The code of zero, when the lowest code is to stand for the bottom of the range.
template <class Quant>
float zero_point_for(const Quant& quant, const ValueRange& range, double step) {
  const auto steps = static_cast<float>(nearest_integer(static_cast<float>(-range.lowest / step)));
  return smaller(quant.weights->lowest + steps, quant.weights->largest);
}

template <class Quant>
Scaling one_level(const Quant& quant, const ValueRange& range) {
  const auto codes = quant.weights;
  const double lowest = range.lowest;
  const double highest = range.highest;
  if (quant.zero_points) {
    const float scale = stored_scale((highest - lowest) / (codes->largest - codes->lowest), quant);
    return {scale, zero_point_for(quant, range, scale)};
  }
  // Below 8 bits, an integer's one extra negative code is worth having.
  const float lowest_code = codes->bits < 8 ? codes->lowest : -codes->largest;
  return {stored_scale(larger(highest / codes->largest, lowest / lowest_code), quant)};
}

template <class Quant>
Scaling with_integer_group_scale(const Quant& quant, const ValueRange& range, float row_scale) {
  const float steps = quant.weights->largest - quant.weights->lowest;
  const double step = larger(1.0, ceiling((double{range.highest} - range.lowest) / row_scale / steps));
  return {row_scale, zero_point_for(quant, range, step * row_scale), static_cast<float>(step)};
}

template <class Quant>
Scaling with_float_group_scale(const Quant& quant, const ValueRange& range, float row_scale) {
  const auto format = quant.group_scale_format;
  const float largest = range.largest_magnitude() / row_scale;
  const u32 bits = format->from_float(largest / quant.weights->largest);
  // Only subnormals lie that far apart.
  const bool clips = largest > (quant.weights->largest + 0.5F) * format->to_float(bits);
  return {row_scale, 0, format->to_float(clips ? bits + 1 : bits)};
}

/// Covers the weights of `range`, which are some of `row`. Each scale is exact in its format, and is infinite where
/// that has none large enough.
template <class Quant>
Scaling choose_scaling(const Quant& quant, const ValueRange& range, const ValueRange& row) {
  if (!quant.has_two_levels()) return one_level(quant, range);
  const auto inner = quant.group_scale_format;
  // The row's largest weight takes the largest float, which leaves the most room below it for small groups.
  const float scale =
      stored_scale(row.largest_magnitude() / (inner->is_integer ? protective_range : inner->largest), quant);
  return inner->is_integer ? with_integer_group_scale(quant, range, scale)
                           : with_float_group_scale(quant, range, scale);
}

/// Finds the codes of the weights that share a scaling.
template <class Quant>
class Rounding {
 public:
  /// No code will stand for more than `largest_weight`, which is what the layer's dtype can hold.
  Rounding(const Quant& quant, const Scaling& scaling, float largest_weight)
      : quant_(quant), scaling_(scaling), usable_(usable_codes(largest_weight)) {}

  /// The one that dequantises nearest to `value`. A float is left for its format to round.
  float code(double value) const {
    const float code = clamped(unbounded_code(value), usable_.lowest, usable_.highest);
    return quant_.weights->is_integer || absolute(code) > rounds_to_zero_ ? code : 0;
  }

 private:
  ValueRange usable_codes(float largest_weight) const {
    const ValueRange allowed = scaling_.allowed_codes(quant_);
    const auto fits = [&](float code) { return absolute(scaling_.dequantise(quant_, code)) <= largest_weight; };
    if (fits(allowed.lowest) && fits(allowed.highest)) return allowed;
    ValueRange usable{scaling_.zero_point, scaling_.zero_point};
    for (u32 bits = 0; bits < 1U << quant_.weights->bits; ++bits) {
      const float code = quant_.weights->to_float(bits);
      if (allowed.contains(code) && fits(code)) usable.include({code, code});
    }
    return usable;
  }

  float unbounded_code(double value) const {
    if (scaling_.group_scale == 0) return 0;
    const double operand = value / scaling_.scale;
    const float steps = static_cast<float>(operand) / scaling_.group_scale;
    if (!quant_.weights->is_integer) return steps;
    if (quant_.rounds_operands()) return nearer_neighbour(operand);
    return scaling_.zero_point + static_cast<float>(nearest_integer(steps));
  }

  /// Rounded operands are not evenly spaced, so the nearer of two neighbours has to be tried.
  float nearer_neighbour(double operand) const {
    const double steps = smaller(quant_.weights->largest - 1.0, absolute(operand) / scaling_.group_scale);
    const auto below = static_cast<float>(static_cast<int>(steps));
    const bool is_above = 2 * absolute(operand) > scaling_.operand(quant_, below) + scaling_.operand(quant_, below + 1);
    const u32 sign = word_of(static_cast<float>(operand)) & float_sign;
    return float_of(word_of(below + static_cast<float>(is_above)) | sign);  // With no branch.
  }

  const Quant& quant_;
  Scaling scaling_;
  ValueRange usable_;
  float rounds_to_zero_ = quant_.weights->to_float(1) / 2;  // Such a float would otherwise keep its sign.
};

}  // namespace kernels::codecs
