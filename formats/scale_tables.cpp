#include "formats/scale_tables.hpp"

namespace nmgen {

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

}  // namespace nmgen
