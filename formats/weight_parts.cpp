#include "formats/weight_parts.hpp"

#include <algorithm>
#include <numeric>

namespace nmgen {
namespace {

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
