#include "formats/weight/check.hpp"

#include <algorithm>
#include <cmath>

#include "formats/weight/codes.hpp"
#include "formats/weight/permutation.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

void check_group_ids(const PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  std::vector<int64_t> sizes(info.scale_columns());
  for (int64_t column = 0; column < info.k; ++column) {
    const int64_t group = scale_column(weight, column);
    if (group < 0 || group >= info.scale_columns())
      fail("column {} is in group {}, which does not exist", column, group);
    const int64_t size = std::min<int64_t>(info.quant.group, info.k - group * info.quant.group);
    if (++sizes[group] > size) fail("group {} has more than its {} columns", group, size);
  }
}

void check_scalings(const Quant& quant, int64_t row, std::span<const Scaling> scalings) {
  const int highest_zero_point = quant.has_two_levels() ? 7 : 8;
  for (int64_t group = 0; const auto& [scale, zero_point, group_scale] : scalings) {
    if (!std::isfinite(scale)) fail("row {}, group {} has the scale {}", row, group, scale);
    if (quant.weights == Number::int4 && (zero_point < -8 || zero_point > highest_zero_point)) {
      fail("row {}, group {} has the zero point {}, outside -8 to {}", row, group, zero_point, highest_zero_point);
    }
    if (std::isnan(group_scale) || std::signbit(group_scale) ||
        (group_scale == 0 && quant.activations == Number::int8)) {
      fail("row {}, group {} has the group scale {}", row, group, group_scale);
    }
    ++group;
  }
}

/// Counts without a branch, so that the loop is quick.
bool has_fp8_nan(std::span<const std::byte> codes) {
  int64_t count = 0;
  for (const std::byte code : codes) count += (code & std::byte{0x7f}) == std::byte{0x7f} ? 1 : 0;
  return count > 0;
}

void check_two_level_codes(const PackedWeight& weight, int64_t row, std::span<const int64_t> columns,
                           std::span<const Scaling> scalings) {
  const Quant& quant = weight.info.quant;
  const std::byte* codes = weight.values.bytes.data() + row * weight.info.value_row_bytes();
  int64_t i = 0;
  for (int64_t group = 0; group < std::ssize(scalings); ++group) {
    const auto [lowest, highest] = scalings[group].allowed_codes(quant);
    for (; i < std::ssize(columns) && columns[i] < (group + 1) * quant.group; ++i) {
      if (const int code = load_code(Number::int4, codes, i); code < lowest || code > highest) {
        fail("row {}, column {} has the code {}, and its group allows {} to {}", row, columns[i], code, lowest,
             highest);
      }
    }
  }
}

void check_quant(const PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  const Quant& quant = info.quant;
  if (quant.group_ids) check_group_ids(weight);
  if (quant.static_activations && !is_valid_input_scale(input_scale_of(weight))) {
    fail("its input scale is {}", input_scale_of(weight));
  }
  parallel_runs(info.n, rows_per_task(info), [&](int64_t first_row, int64_t end_row) {
    ColumnReader reader(weight);
    std::vector<Scaling> scalings;
    for (int64_t row = first_row; row < end_row; ++row) {
      read_scalings(weight, row, scalings);
      check_scalings(quant, row, scalings);
      if (quant.has_two_levels()) check_two_level_codes(weight, row, inside_row(reader.columns(row), info.k), scalings);
      if (quant.weights == Number::fp8 &&
          has_fp8_nan(weight.values.bytes.subspan(row * info.value_row_bytes(), info.value_row_bytes()))) {
        fail("row {} has a NaN", row);
      }
    }
  });
}

}  // namespace

bool is_valid_input_scale(float scale) { return scale > 0 && std::isfinite(scale) && std::isfinite(1 / scale); }

void check_weight(const PackedWeight& weight, std::string_view name) {
  for (const WeightPart& part : parts_of(weight.info)) {
    if (const int64_t size = std::ssize((weight.*part.bytes).bytes); size != part.size_in_bytes()) {
      fail("{} has {} bytes of {}, but must have {}", name, size, part.name, part.size_in_bytes());
    }
  }
  check_positions(weight, name);
  check_permutation(weight, name);
  if (weight.info.quant.is_none()) return;
  try {
    check_quant(weight);
  } catch (const Error& error) {
    fail("{} is damaged: {}; pack the model again", name, error.what());
  }
}

}  // namespace nmgen
