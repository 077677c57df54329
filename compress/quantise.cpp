#include "compress/quantise.hpp"

#include "formats/weight/check.hpp"
#include "formats/weight/permutation.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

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

/// Calls `work(group, first, end)` for the values of a row in each `group_size` columns, or in all if that is 0.
template <class Work>
void for_each_group(std::span<const int64_t> columns, int64_t group_size, Work work) {
  for (size_t first = 0, end = 0; first < columns.size(); first = end) {
    const int64_t group = group_size == 0 ? 0 : columns[first] / group_size;
    end = group_size == 0 ? columns.size() : first;
    while (end < columns.size() && columns[end] < (group + 1) * group_size) ++end;
    work(group, first, end);
  }
}

/// [n, scale_columns] of `info`.
std::vector<ValueRange> row_ranges(const PackedWeight& plain, const WeightInfo& info, const QuantiseOptions& options) {
  std::vector<ValueRange> ranges(info.n * info.scale_columns());
  parallel_runs(info.n, rows_per_task(info), [&](int64_t first_row, int64_t end_row) {
    RowDecoder decoder(plain);
    for (int64_t row = first_row; row < end_row; ++row) {
      const DecodedRow weights = decoder.decode(row);
      for_each_group(weights.columns, info.quant.group, [&](int64_t group, size_t first, size_t end) {
        ValueRange range;
        for (size_t i = first; i < end; ++i) {
          const auto value = static_cast<float>(weights.values[i]);
          if (!std::isfinite(value)) {
            fail("{}: row {}, column {} is {}, which cannot be quantised", options.name, options.first_row + row,
                 callers_column(plain, weights.columns[i]), std::isnan(value) ? "NaN" : "infinite");
          }
          range.include({value, value});
        }
        ranges[row * info.scale_columns() + group] = range;
      });
    }
  });
  return ranges;
}

/// [scale_rows, scale_columns]
std::vector<ValueRange> scale_ranges(const PackedWeight& plain, const WeightInfo& info,
                                     const QuantiseOptions& options) {
  const int64_t width = info.scale_columns();
  const std::vector<ValueRange> rows = row_ranges(plain, info, options);
  std::vector<ValueRange> ranges(info.scale_rows() * width);
  if (info.quant.scales == ScaleShape::tensor) ranges.front() = options.whole_range;
  for (int64_t row = 0; row < info.n; ++row) {
    for (int64_t group = 0; group < width; ++group) {
      ranges[info.scale_row(row) * width + group].include(rows[row * width + group]);
    }
  }
  return ranges;
}

void add_scales(const PackedWeight& plain, PackedWeight& weight, const QuantiseOptions& options) {
  const WeightInfo& info = weight.info;
  const std::vector<ValueRange> ranges = scale_ranges(plain, info, options);
  ScaleTables tables(info);
  std::vector<Scaling> scalings(info.scale_columns());
  for (int64_t row = 0; row < info.scale_rows(); ++row) {
    choose_scalings(info.quant, std::span(ranges).subspan(row * scalings.size(), scalings.size()), scalings);
    if (std::ranges::any_of(scalings, [](const Scaling& scaling) { return std::isinf(scaling.scale); })) {
      fail("{} has weights too large for scales of {}; use scales=fp32", options.name, name_of(info.quant.scale_dtype));
    }
    tables.write(row, scalings);
  }
  tables.move_to(weight);
}

QuantLoss round_row(const WeightInfo& info, const DecodedRow& weights, std::span<const Scaling> scalings,
                    std::span<int8_t> codes) {
  const Quant quant = info.quant;
  QuantLoss loss;
  for_each_group(weights.columns, quant.group, [&](int64_t group, size_t first, size_t end) {
    const Scaling scaling = scalings[group];
    const CodeRange allowed = scaling.allowed_codes(quant);
    for (size_t i = first; i < end; ++i) {
      const double value = weights.values[i];
      const int code = nearest_code(quant, scaling, allowed, value, largest_finite(info.dtype));
      const double error = scaling.decode(quant, code) - value;
      loss.add({error * error, value * value});
      codes[i] = static_cast<int8_t>(code);
    }
  });
  return loss;
}

QuantLoss add_codes(const PackedWeight& plain, PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  std::vector<std::byte> values(info.n * info.value_row_bytes());
  std::vector<QuantLoss> losses(info.n);
  parallel_runs(info.n, rows_per_task(info), [&](int64_t first_row, int64_t end_row) {
    RowDecoder decoder(plain);
    std::vector<Scaling> scalings;
    std::vector<int8_t> codes;
    for (int64_t row = first_row; row < end_row; ++row) {
      const DecodedRow weights = decoder.decode(row);
      read_scalings(weight, row, scalings);
      codes.resize(weights.values.size());
      losses[row] = round_row(info, weights, scalings, codes);
      store_codes(info.quant.weights, codes, values.data() + row * info.value_row_bytes());
    }
  });
  weight.values = SharedBytes::own(std::move(values));
  QuantLoss total;
  for (const QuantLoss& loss : losses) total.add(loss);
  return total;
}

SharedBytes consecutive_groups(const WeightInfo& info) {
  std::vector<std::byte> ids(info.group_id_bytes());
  for (int32_t column = 0; column < info.k; ++column) store(ids.data(), column, column / info.quant.group);
  return SharedBytes::own(std::move(ids));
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
  for (const ValueRange& range : row_ranges(plain, plain.info, {.name = name, .first_row = first_row})) {
    whole.include(range);
  }
  return whole;
}

Quantised quantise(const PackedWeight& plain, const Quant& quant, const QuantiseOptions& options) {
  if (!plain.info.quant.is_none()) fail("{} is quantised already", options.name);
  check_input_scale(quant, options.input_scale);
  if (quant.is_none()) return {plain, {}};
  PackedWeight weight{.info = plain.info, .positions = plain.positions, .permutation = plain.permutation};
  if (plain.info.permuted) with_context(options.name, [&] { require_permutable(quant); });
  weight.info.quant = quant;
  if (quant.group_ids) weight.group_ids = consecutive_groups(weight.info);
  if (options.input_scale) set_input_scale(weight, *options.input_scale);
  add_scales(plain, weight, options);
  const QuantLoss loss = add_codes(plain, weight);
  return {std::move(weight), loss};
}

}  // namespace nmgen
