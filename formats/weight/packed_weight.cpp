#include "formats/weight/packed_weight.hpp"

#include <charconv>
#include <numeric>
#include <utility>

#include "formats/weight/unstructured.hpp"
#include "formats/weight/wide_rows.hpp"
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

/// Numbers that share bytes are stored as those bytes.
TensorInfo matrix_of(const std::string& name, const NumberFormat* format, int64_t rows, int64_t columns) {
  return {name, std::string(format->tensor_type), {rows, format->bits < 8 ? format->row_bytes(columns) : columns}};
}

int rows_per_scale(const Quant& quant) {
  return quant.scales == ScaleShape::tensor ? 0 : quant.scales == ScaleShape::block ? Quant::block_size : 1;
}

constexpr std::string_view unstructured_prefix = "unstructured:";

Pattern parse_share(std::string_view text) {
  std::string_view rest = text;
  int percent = 0;
  if (!take_number(rest, text.starts_with(unstructured_prefix) ? unstructured_prefix : "", percent) || rest != "%" ||
      percent < 1 || percent > most_zeros_percent) {
    fail("'{}' is not a share of zeros: write a whole percentage from 1% to {}%", text, most_zeros_percent);
  }
  return unstructured(percent);
}

}  // namespace

Pattern Pattern::parse(std::string_view text) {
  if (text == "dense") return {};
  if (text == "unstructured") return any_unstructured;
  if (text.ends_with('%') || text.starts_with(unstructured_prefix)) return parse_share(text);
  Pattern pattern;
  std::string_view rest = text;
  bool well_formed = take_number(rest, "", pattern.keep) && take_number(rest, ":", pattern.group);
  if (well_formed && !rest.empty()) {
    well_formed = take_number(rest, "/", pattern.grain_rows) && take_number(rest, "x", pattern.grain_columns);
  }
  if (!well_formed || !rest.empty()) {
    fail(
        "'{}' is not a pattern: write N:M as in 2:4, N:M/VxB as in 8:32/32x1, a share of zeros as in 60%, unstructured "
        "or dense",
        text);
  }
  if (pattern.keep < 1 || pattern.keep > pattern.group) {
    fail("pattern '{}' is impossible: N counts the weights kept of every M, so it must be from 1 to M", text);
  }
  if (pattern.group > max_group) fail("pattern '{}' is impossible: M must be at most {}", text, max_group);
  for (const int side : {pattern.grain_rows, pattern.grain_columns}) {
    if (side < 1 || side > max_block_side)
      fail("pattern '{}' is impossible: V and B must be from 1 to {}", text, max_block_side);
  }
  return pattern.is_dense() ? Pattern{} : pattern;
}

std::string Pattern::text() const {
  if (is_dense()) return "dense";
  if (is_unstructured)
    return zeros_percent == 0 ? "unstructured" : fmt::format("{}{}%", unstructured_prefix, zeros_percent);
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
  add(matrix_of("values", info.value_format(), info.n, info.values_per_row()), &PackedWeight::values, 1);
  add({"positions", "U8", {info.bands(), info.metadata_row_bytes()}}, &PackedWeight::metadata, info.pattern.grain_rows);
  if (info.permuted) add({"permutation", "I32", {info.k}}, &PackedWeight::permutation, 0);
  const Quant& quant = info.quant;
  if (quant.is_none()) return parts;

  const auto add_table = [&](const char* name, SharedBytes PackedWeight::*bytes, const NumberFormat* format,
                             int64_t columns) {
    add(matrix_of(name, format, info.scale_rows(), columns), bytes, rows_per_scale(quant));
  };
  const int64_t groups = info.scale_columns();
  add_table("scales", &PackedWeight::scales, quant.scale_format, quant.has_two_levels() ? 1 : groups);
  if (quant.has_two_levels()) add_table("group_scales", &PackedWeight::group_scales, quant.group_scale_format, groups);
  if (quant.zero_points) add_table("zero_points", &PackedWeight::zero_points, numbers::int8, groups);
  if (quant.group_ids) add({"group_ids", "I32", {info.k}}, &PackedWeight::group_ids, 0);
  if (quant.static_activations) add({"input_scale", "F32", {1}}, &PackedWeight::input_scale, 0);
  if (quant.has_wide_rows()) {
    const int64_t panels = ceil_div(info.n, panel_rows);
    add({"wide_rows", "U8", {panels, panel_rows / 8}}, &PackedWeight::wide_rows, panel_rows);
    add({"low_codes", "U8", {panels, slots_per_panel(quant) * info.value_row_bytes()}}, &PackedWeight::low_codes,
        panel_rows);
  }
  return parts;
}

std::vector<WeightPart> stored_parts_of(const WeightInfo& info) {
  std::vector<WeightPart> parts = parts_of(info);
  if (!info.pattern.is_unstructured) return parts;
  const int bits = info.value_bits();
  const int64_t to_end_a_byte = bits % 8 == 0 ? 0 : ceil_div(8, bits);
  parts[0].shape = matrix_of({}, info.value_format(), info.n, room_per_row(info) + to_end_a_byte).shape;
  parts[1].shape = {info.n, ceil_div(info.k, 8)};
  return parts;
}

int64_t WeightInfo::packed_bytes() const {
  int64_t bytes = 0;
  for (const WeightPart& part : stored_parts_of(*this)) bytes += part.size_in_bytes();
  return bytes;
}

WeightBuilder::WeightBuilder(PackedWeight start) : weight_(std::move(start)) {
  for (const WeightPart& part : parts_of(weight_.info)) {
    if ((weight_.*part.bytes).bytes.empty())
      weight_.*part.bytes = SharedBytes::own(std::vector<std::byte>(part.size_in_bytes()));
  }
}

void WeightBuilder::write_rows(int64_t first, const PackedWeight& rows) const {
  for (const WeightPart& part : parts_of(weight_.info)) {
    if (part.is_written_from(first))
      std::ranges::copy((rows.*part.bytes).bytes, bytes(part.bytes) + part.offset_of(first));
  }
}

bool ties_rows(const WeightInfo& info) { return info.pattern.grain_rows > 1 || info.quant.scales == ScaleShape::block; }

int64_t row_step(const WeightInfo& info) {
  const Quant& quant = info.quant;
  return std::lcm(info.pattern.grain_rows, quant.scales == ScaleShape::block ? Quant::block_size
                                           : quant.has_wide_rows()           ? panel_rows
                                                                             : 1);
}

int64_t column_step(const WeightInfo& info) { return std::lcm(width_of(info.pattern), std::max(info.quant.group, 1)); }

Permutation identity_permutation(int64_t size) {
  Permutation permutation(size);
  std::iota(permutation.begin(), permutation.end(), 0);
  return permutation;
}

Permutation permutation_of(const PackedWeight& weight) {
  Permutation permutation(weight.permutation.bytes.size() / sizeof(int32_t));
  std::ranges::copy(weight.permutation.bytes, std::as_writable_bytes(std::span(permutation)).begin());
  return permutation;
}

PackedWeight with_permutation(PackedWeight stored, const Permutation& permutation) {
  stored.info.permuted = !permutation.empty();
  if (stored.info.permuted) require_permutable(stored.info.quant);
  stored.permutation = SharedBytes::copy_of(std::as_bytes(std::span(permutation)));
  return stored;
}

void require_permutable(const Quant& quant) {
  if (!quant.group_ids && quant.outliers == 0) return;
  fail("a permuted weight cannot have the quant option '{}'; leave out that option, or the permutation",
       quant.group_ids ? "group-ids" : "outliers");
}

}  // namespace nmgen
