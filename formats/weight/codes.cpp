#include "formats/weight/codes.hpp"

#include <algorithm>

namespace nmgen {

void store_codes(Number weights, std::span<const int8_t> codes, std::byte* row) {
  if (weights != Number::int4) {
    std::ranges::copy(std::as_bytes(codes), row);
    return;
  }
  const size_t pairs = codes.size() / 2;
  for (size_t i = 0; i < pairs; ++i) row[i] = static_cast<std::byte>((codes[2 * i] & 15) | codes[2 * i + 1] << 4);
  if (codes.size() % 2 != 0) row[pairs] = static_cast<std::byte>(codes.back() & 15);
}

CodeRange Scaling::allowed_codes(const Quant& quant) const {
  if (quant.weights != Number::int4) return {-128, 127};
  if (quant.activations == Number::none) return {-8, 7};
  if (quant.activations == Number::fp8) return {-7, 7};
  const int reach = 127 / static_cast<int>(group_scale);
  return {std::max(-8, zero_point - reach), std::min(7, zero_point + reach)};
}

void read_scalings(const PackedWeight& weight, int64_t row, std::vector<Scaling>& scalings) {
  const WeightInfo& info = weight.info;
  const Quant& quant = info.quant;
  const int64_t first = info.scale_row(row) * info.scale_columns();
  scalings.assign(info.scale_columns(), {});
  with_element(quant.scale_dtype, [&]<class Element>(Element) {
    for (int64_t index = first; Scaling & scaling : scalings) {
      scaling.scale = load_float<Element>(weight.scales.bytes.data(), quant.has_two_levels() ? row : index);
      if (quant.zero_points) scaling.zero_point = int{load<int8_t>(weight.zero_points.bytes.data(), index)};
      if (quant.has_two_levels()) {
        const auto bits = load<uint8_t>(weight.group_scales.bytes.data(), index);
        scaling.group_scale = quant.activations == Number::fp8 ? Fp8::to_float(bits) : static_cast<float>(bits);
      }
      ++index;
    }
  });
}

DecodedRow RowDecoder::decode(int64_t row) {
  const WeightInfo& info = weight_.info;
  const Quant quant = info.quant;
  const std::span<const int64_t> columns = inside_row(reader_.columns(row), info.k);
  const std::byte* stored = weight_.values.bytes.data() + row * info.value_row_bytes();
  values_.resize(columns.size());
  if (quant.is_none()) {
    with_element(info.dtype, [&]<class Element>(Element) {
      for (int64_t i = 0; i < std::ssize(columns); ++i) values_[i] = load_float<Element>(stored, i);
    });
  } else {
    read_scalings(weight_, row, scalings_);
    for (int64_t i = 0; i < std::ssize(columns); ++i) {
      values_[i] = scalings_[scale_column(weight_, columns[i])].decode(quant, load_code(quant.weights, stored, i));
    }
  }
  return {columns, values_};
}

ScaleTables::ScaleTables(const WeightInfo& info)
    : info_(info),
      scales_(info.scale_bytes()),
      group_scales_(info.group_scale_bytes()),
      zero_points_(info.zero_point_bytes()) {}

void ScaleTables::write(int64_t scale_row, std::span<const Scaling> scalings) {
  const Quant& quant = info_.quant;
  with_element(quant.scale_dtype, [&]<class Element>(Element) {
    for (int64_t index = scale_row * info_.scale_columns(); const Scaling& scaling : scalings) {
      store(scales_.data(), quant.has_two_levels() ? scale_row : index, Element::from_float(scaling.scale));
      if (quant.zero_points) store(zero_points_.data(), index, static_cast<int8_t>(scaling.zero_point));
      if (quant.has_two_levels()) {
        const float scale = scaling.group_scale;
        store(group_scales_.data(), index,
              quant.activations == Number::fp8 ? Fp8::from_float(scale) : static_cast<uint8_t>(scale));
      }
      ++index;
    }
  });
}

void ScaleTables::move_to(PackedWeight& weight) {
  weight.scales = SharedBytes::own(std::move(scales_));
  weight.group_scales = SharedBytes::own(std::move(group_scales_));
  weight.zero_points = SharedBytes::own(std::move(zero_points_));
}

float input_scale_of(const PackedWeight& weight) {
  return weight.info.quant.static_activations ? load<float>(weight.input_scale.bytes.data(), 0) : 0;
}

void set_input_scale(PackedWeight& weight, float scale) {
  weight.input_scale = SharedBytes::own(from_floats({&scale, 1}, DType::fp32));
}

}  // namespace nmgen
