#include "formats/quantise.hpp"

#include "formats/activation_quant.hpp"
#include "formats/errors.hpp"
#include "formats/parallel.hpp"
#include "formats/permutation.hpp"
#include "formats/precision.hpp"
#include "formats/scale_tables.hpp"
#include "formats/weight_check.hpp"

namespace nmgen {
namespace {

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
