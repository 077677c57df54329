#include "formats/weight/packed_weight.hpp"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "support/errors.hpp"

namespace nmgen {
namespace {

/// Removes `prefix` and the number after it from the front of `text`.
bool take_number(std::string_view& text, std::string_view prefix, int& number) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc{};
}

TensorInfo values_of(const WeightInfo& info) {
  const Number weights = info.quant.weights;
  if (weights == Number::none) return {"values", tensor_type(info.dtype), {info.n, info.values_per_row()}};
  const char* type = weights == Number::fp8 ? "F8_E4M3" : weights == Number::int8 ? "I8" : "U8";
  return {"values", type, {info.n, info.value_row_bytes()}};
}

int rows_per_scale(const Quant& quant) {
  return quant.scales == ScaleShape::tensor ? 0 : quant.scales == ScaleShape::block ? Quant::block_size : 1;
}

}  // namespace

Pattern Pattern::parse(std::string_view text) {
  if (text == "dense") return {};
  Pattern pattern;
  std::string_view rest = text;
  bool well_formed = take_number(rest, "", pattern.keep) && take_number(rest, ":", pattern.group);
  if (well_formed && !rest.empty()) {
    well_formed = take_number(rest, "/", pattern.grain_rows) && take_number(rest, "x", pattern.grain_columns);
  }
  if (!well_formed || !rest.empty()) {
    fail("'{}' is not a pattern: write N:M as in 2:4, N:M/VxB as in 8:32/32x1, or dense", text);
  }
  if (pattern.keep < 1 || pattern.keep > pattern.group) {
    fail("pattern '{}' is impossible: N counts the weights kept of every M, so it must be from 1 to M", text);
  }
  if (pattern.group > max_group) fail("pattern '{}' is impossible: M must be at most {}", text, max_group);
  for (const int side : {pattern.grain_rows, pattern.grain_columns}) {
    if (side < 1 || side > max_grain) fail("pattern '{}' is impossible: V and B must be from 1 to {}", text, max_grain);
  }
  return pattern.is_dense() ? Pattern{} : pattern;
}

std::string Pattern::text() const {
  if (is_dense()) return "dense";
  if (grain_rows == 1 && grain_columns == 1) return fmt::format("{}:{}", keep, group);
  return fmt::format("{}:{}/{}x{}", keep, group, grain_rows, grain_columns);
}

Shape Shape::parse(std::string_view text) {
  const auto parse_size = [&](std::string_view digits) {
    int64_t size = 0;
    const char* end = digits.data() + digits.size();
    if (std::from_chars(digits.data(), end, size).ptr != end || size < 1 || size > max_size) {
      fail("'{}' is not a shape: write outputs x inputs, each from 1 to {}, as in 4096x14336", text, max_size);
    }
    return size;
  };
  const size_t cross = text.find_first_of("xX");
  return {parse_size(text.substr(0, cross)), parse_size(cross == std::string_view::npos ? "" : text.substr(cross + 1))};
}

void require_valid_shape(const WeightInfo& info) {
  if (std::min(info.n, info.k) < 1 || std::max(info.n, info.k) > max_dimension) {
    fail("the weight is {}x{}, but n and k must be from 1 to {}", info.n, info.k, max_dimension);
  }
}

std::vector<WeightPart> parts_of(const WeightInfo& info) {
  std::vector<WeightPart> parts;
  const auto add = [&](TensorInfo tensor, SharedBytes PackedWeight::*bytes, int64_t rows_covered) {
    parts.push_back({std::move(tensor), bytes, rows_covered});
  };
  add(values_of(info), &PackedWeight::values, 1);
  add({"positions", "U8", {info.position_rows(), info.position_row_bytes()}}, &PackedWeight::positions,
      info.pattern.grain_rows);
  if (info.permuted) add({"permutation", "I32", {info.k}}, &PackedWeight::permutation, 0);
  const Quant& quant = info.quant;
  if (quant.is_none()) return parts;

  const std::vector<int64_t> grid = {info.scale_rows(), info.scale_columns()};
  add({"scales", tensor_type(quant.scale_dtype), quant.has_two_levels() ? std::vector<int64_t>{info.n, 1} : grid},
      &PackedWeight::scales, rows_per_scale(quant));
  if (quant.has_two_levels()) {
    add({"group_scales", quant.activations == Number::fp8 ? "F8_E4M3" : "U8", grid}, &PackedWeight::group_scales, 1);
  }
  if (quant.zero_points) add({"zero_points", "I8", grid}, &PackedWeight::zero_points, rows_per_scale(quant));
  if (quant.group_ids) add({"group_ids", "I32", {info.k}}, &PackedWeight::group_ids, 0);
  if (quant.static_activations) add({"input_scale", "F32", {1}}, &PackedWeight::input_scale, 0);
  return parts;
}

int64_t row_step(const WeightInfo& info) {
  return std::lcm(info.pattern.grain_rows, info.quant.scales == ScaleShape::block ? Quant::block_size : 1);
}

int64_t column_step(const WeightInfo& info) {
  return std::lcm(info.pattern.group * info.pattern.grain_columns, std::max(info.quant.group, 1));
}

}  // namespace nmgen
