#include "formats/weight/codes.hpp"

namespace nmgen {
namespace {

/// One of the tables that a weight's scalings are stored in.
struct Table {
  float Scaling::*field;
  const NumberFormat* format;  ///< Null if the quant has no such table.
  int64_t columns;

  int64_t offset_of(int64_t scale_row) const { return scale_row * format->row_bytes(columns); }
};

/// The scales, the groups' scales and the zero points.
std::array<Table, 3> tables_of(const WeightInfo& info) {
  const Quant& quant = info.quant;
  const int64_t columns = info.scale_columns();
  return {{{&Scaling::scale, quant.scale_format, quant.has_two_levels() ? 1 : columns},
           {&Scaling::group_scale, quant.group_scale_format, columns},
           {&Scaling::zero_point, quant.zero_points ? numbers::int8 : nullptr, columns}}};
}

}  // namespace

void read_values(const PackedWeight& weight, int64_t row, std::span<float> values) {
  weight.info.value_format()->decode(weight.values.bytes.data() + row * weight.info.value_row_bytes(), values);
}

void read_scalings(const PackedWeight& weight, int64_t row, std::vector<Scaling>& scalings) {
  const std::array parts = {&weight.scales, &weight.group_scales, &weight.zero_points};
  scalings.assign(weight.info.scale_columns(), {});
  std::vector<float> values;
  for (int i = 0; const Table& table : tables_of(weight.info)) {
    const std::byte* bytes = parts[i++]->bytes.data();
    if (table.format == nullptr) continue;
    values.resize(table.columns);
    table.format->decode(bytes + table.offset_of(weight.info.scale_row(row)), values);
    for (size_t j = 0; j < scalings.size(); ++j) scalings[j].*table.field = values[table.columns == 1 ? 0 : j];
  }
}

DecodedRow RowDecoder::decode(int64_t row) {
  const Quant quant = weight_.info.quant;
  const std::span<const int64_t> columns = inside_row(reader_.columns(row), weight_.info.k);
  codes_.resize(columns.size());
  read_values(weight_, row, codes_);
  if (quant.is_none()) {
    values_.assign(codes_.begin(), codes_.end());
  } else {
    read_scalings(weight_, row, scalings_);
    values_.resize(columns.size());
    for (size_t i = 0; i < columns.size(); ++i) {
      values_[i] = scalings_[scale_column(weight_, columns[i])].dequantise(quant, codes_[i]);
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
  const std::array parts = {&scales_, &group_scales_, &zero_points_};
  std::vector<float> values;
  for (int i = 0; const Table& table : tables_of(info_)) {
    std::byte* bytes = parts[i++]->data();
    if (table.format == nullptr) continue;
    values.resize(table.columns);
    std::ranges::transform(scalings.first(table.columns), values.begin(), table.field);
    table.format->encode(values, bytes + table.offset_of(scale_row));
  }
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
