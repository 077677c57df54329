#include "compress/quantise.hpp"

#include "formats/numbers/codecs.hpp"
#include "formats/weight/codes.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

/// QServe's protective range: a group's step is then at most 16, so that rounding to it never passes 127.
constexpr double protective_range = 119;

/// Rounds up, so that no weight is clipped and no scale underflows. Weights that are all zero get 1.
float stored_scale(double scale, const Quant& quant) {
  if (scale == 0) return 1;
  const NumberFormat& format = *quant.scale_format;
  const uint32_t bits = format.from_float(static_cast<float>(scale));
  return format.to_float(format.to_float(bits) < scale ? bits + 1 : bits);
}

/// The code of zero, when the lowest code is to stand for the bottom of the range.
float zero_point_for(const NumberFormat& codes, const ValueRange& range, double step) {
  return std::min(codes.largest,
                  codes.lowest + static_cast<float>(nearest_integer(static_cast<float>(-range.lowest / step))));
}

Scaling one_level(const Quant& quant, const ValueRange& range) {
  const NumberFormat& codes = *quant.weights;
  const double lowest = range.lowest;
  const double highest = range.highest;
  if (quant.zero_points) {
    const float scale = stored_scale((highest - lowest) / (codes.largest - codes.lowest), quant);
    return {scale, zero_point_for(codes, range, scale)};
  }
  // Below 8 bits, an integer's one extra negative code is worth having.
  return {stored_scale(std::max(highest / codes.largest, lowest / (codes.bits < 8 ? codes.lowest : -codes.largest)),
                       quant)};
}

Scaling with_integer_group_scale(const Quant& quant, const ValueRange& range, float row_scale) {
  const NumberFormat& codes = *quant.weights;
  const double step =
      std::max(1.0, std::ceil((double{range.highest} - range.lowest) / row_scale / (codes.largest - codes.lowest)));
  return {row_scale, zero_point_for(codes, range, step * row_scale), static_cast<float>(step)};
}

Scaling with_float_group_scale(const Quant& quant, const ValueRange& range, float row_scale) {
  const NumberFormat& format = *quant.group_scale_format;
  const float largest = range.largest_magnitude() / row_scale;
  const uint32_t bits = format.from_float(largest / quant.weights->largest);
  const bool clips =
      largest > (quant.weights->largest + 0.5F) * format.to_float(bits);  // Only subnormals lie that far apart.
  return {row_scale, 0, format.to_float(clips ? bits + 1 : bits)};
}

/// Sets a row of `scalings` to cover the weights of `ranges`. Each scale is exact in its format, and is infinite where
/// that has none large enough.
void choose_scalings(const Quant& quant, std::span<const ValueRange> ranges, std::span<Scaling> scalings) {
  if (!quant.has_two_levels()) {
    std::ranges::transform(ranges, scalings.begin(), [&](const ValueRange& range) { return one_level(quant, range); });
    return;
  }
  ValueRange row;
  for (const ValueRange& range : ranges) row.include(range);
  const NumberFormat& inner = *quant.group_scale_format;
  // The row's largest weight takes the largest float, which leaves the most room below it for small groups.
  const float scale =
      stored_scale(row.largest_magnitude() / (inner.is_integer ? protective_range : inner.largest), quant);
  std::ranges::transform(ranges, scalings.begin(), [&](const ValueRange& range) {
    return inner.is_integer ? with_integer_group_scale(quant, range, scale)
                            : with_float_group_scale(quant, range, scale);
  });
}

/// The allowed codes that stand for weights which the layer's dtype can hold.
ValueRange usable_codes(const WeightInfo& info, const Scaling& scaling) {
  const ValueRange allowed = scaling.allowed_codes(info.quant);
  const auto fits = [&](float code) {
    return std::abs(scaling.dequantise(info.quant, code)) <= format_of(info.dtype)->largest;
  };
  if (fits(allowed.lowest) && fits(allowed.highest)) return allowed;
  ValueRange usable{scaling.zero_point, scaling.zero_point};
  for (uint32_t bits = 0; bits < 1U << info.value_bits(); ++bits) {
    const float code = info.quant.weights->to_float(bits);
    if (allowed.contains(code) && fits(code)) usable.include({code, code});
  }
  return usable;
}

/// Rounded operands are not evenly spaced, so the nearer of two neighbours has to be tried.
float nearer_neighbour(const Quant& quant, const Scaling& scaling, double operand) {
  const auto below = static_cast<float>(
      static_cast<int>(std::min(std::abs(operand) / scaling.group_scale, quant.weights->largest - 1.0)));
  const bool is_above = 2 * std::abs(operand) > scaling.operand(quant, below) + scaling.operand(quant, below + 1);
  return std::copysign(below + static_cast<float>(is_above), static_cast<float>(operand));  // With no branch.
}

/// The code that dequantises nearest to `value`. A float is left for its format to round.
float code_for(const Quant& quant, const Scaling& scaling, double value) {
  if (scaling.group_scale == 0) return 0;
  const double operand = value / scaling.scale;
  const float steps = static_cast<float>(operand) / scaling.group_scale;
  if (!quant.weights->is_integer) return steps;
  if (quant.rounds_operands()) return nearer_neighbour(quant, scaling, operand);
  return scaling.zero_point + static_cast<float>(nearest_integer(steps));
}

/// For each row, the range of each `group` columns.
std::vector<ValueRange> row_ranges(const PackedWeight& plain, int group, const QuantiseOptions& options) {
  const int64_t width = group > 0 ? ceil_div(plain.info.k, group) : 1;
  std::vector<ValueRange> ranges(plain.info.n * width);
  for_each_decoded_row(plain, [&](int64_t row, const DecodedRow& weights) {
    for_each_group(weights.columns, group, [&](int64_t index, int64_t first, int64_t end) {
      ValueRange range;
      for (int64_t i = first; i < end; ++i) {
        const auto value = static_cast<float>(weights.values[i]);
        if (!std::isfinite(value)) {
          fail("{}: row {}, column {} is {}, which cannot be quantised", options.name, options.first_row + row,
               callers_column(plain, weights.columns[i]), std::isnan(value) ? "NaN" : "infinite");
        }
        range.include({value, value});
      }
      ranges[row * width + index] = range;
    });
  });
  return ranges;
}

/// [scale_rows, scale_columns] of `info`.
std::vector<ValueRange> scale_ranges(const PackedWeight& plain, const WeightInfo& info,
                                     const QuantiseOptions& options) {
  if (options.whole_range) return {*options.whole_range};
  const int64_t width = info.scale_columns();
  std::vector<ValueRange> ranges(info.scale_rows() * width);
  for (int64_t i = 0; const ValueRange& range : row_ranges(plain, info.quant.group, options)) {
    ranges[info.scale_row(i / width) * width + i % width].include(range);
    ++i;
  }
  return ranges;
}

void write_scales(const PackedWeight& plain, const WeightBuilder& builder, const QuantiseOptions& options) {
  const WeightInfo& info = builder.weight().info;
  const std::vector<ValueRange> ranges = scale_ranges(plain, info, options);
  std::vector<Scaling> scalings(info.scale_columns());
  for (int64_t row = 0; row < info.scale_rows(); ++row) {
    choose_scalings(info.quant, std::span(ranges).subspan(row * scalings.size(), scalings.size()), scalings);
    if (std::ranges::any_of(scalings, [](const Scaling& scaling) { return std::isinf(scaling.scale); })) {
      fail("{} has weights too large for scales of {}; use scales=fp32", options.name, info.quant.scale_format->name);
    }
    write_scalings(builder, row, scalings);
  }
}

Loss write_codes(const WeightBuilder& builder, int64_t row, const DecodedRow& weights) {
  const WeightInfo info = builder.weight().info;
  std::vector<Scaling> scalings;
  read_scalings(builder.weight(), row, scalings);
  std::vector<float> codes(weights.values.size());
  const NumberFormat& format = *info.quant.weights;
  const float rounds_to_zero = format.to_float(1) / 2;  // Such a float would otherwise keep its sign.
  for_each_group(weights.columns, info.quant.group, [&](int64_t group, int64_t first, int64_t end) {
    const Scaling scaling = scalings[group];
    const ValueRange usable = usable_codes(info, scaling);
    for (int64_t i = first; i < end; ++i) {
      const float code = std::clamp(code_for(info.quant, scaling, weights.values[i]), usable.lowest, usable.highest);
      codes[i] = format.is_integer || std::abs(code) > rounds_to_zero ? code : 0;
    }
  });
  format.encode(codes, builder.values(row));
  if (!format.is_integer) format.decode(builder.values(row), codes);

  Loss loss;
  for_each_group(weights.columns, info.quant.group, [&](int64_t group, int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      const double value = weights.values[i], error = scalings[group].dequantise(info.quant, codes[i]) - value;
      loss.add({error * error, value * value});
    }
  });
  return loss;
}

}  // namespace

void check_input_scale(const Quant& quant, std::optional<float> input_scale) {
  if (quant.static_activations && !input_scale) {
    fail(
        "a static quant needs an input scale, such as --input-scale gives: the largest magnitude of x, divided by 127 "
        "for int8 or 448 for fp8");
  }
  if (input_scale && !quant.static_activations)
    fail("an input scale is only for a static quant, as in w8a8-fp8,static");
  if (input_scale && !is_valid_input_scale(*input_scale)) {
    fail("the input scale is {}, but must be positive, with a finite inverse", *input_scale);
  }
}

ValueRange value_range(const PackedWeight& plain, std::string_view name, int64_t first_row) {
  ValueRange whole;
  for (const ValueRange& range : row_ranges(plain, /*group=*/0, {.name = name, .first_row = first_row})) {
    whole.include(range);
  }
  return whole;
}

Quantised quantise(const PackedWeight& plain, const Quant& quant, const QuantiseOptions& options) {
  if (!plain.info.quant.is_none()) fail("{} is quantised already", options.name);
  check_input_scale(quant, options.input_scale);
  if (quant.is_none()) return {plain, {}};
  PackedWeight weight{.info = plain.info, .metadata = plain.metadata, .permutation = plain.permutation};
  if (plain.info.permuted) with_context(options.name, [&] { require_permutable(quant); });
  weight.info.quant = quant;
  if (options.input_scale) set_input_scale(weight, *options.input_scale);
  const WeightBuilder builder(weight);
  for (int32_t column = 0; quant.group_ids && column < plain.info.k; ++column) {
    store(builder.bytes(&PackedWeight::group_ids), column, column / quant.group);
  }
  write_scales(plain, builder, options);

  std::vector<Loss> losses(plain.info.n);
  for_each_decoded_row(
      plain, [&](int64_t row, const DecodedRow& weights) { losses[row] = write_codes(builder, row, weights); });
  Quantised result{builder.weight()};
  for (const Loss& loss : losses) result.loss.add(loss);
  return result;
}

}  // namespace nmgen
