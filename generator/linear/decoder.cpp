#include "generator/linear/decoder.hpp"

#include <fmt/core.h>

#include "generator/linear/weight_layout.hpp"

namespace nmgen {
namespace {

using kernels::ScaleLayout;

std::string_view type_of(const NumberFormat* format) { return format == nullptr ? "Value" : format->device_type; }

std::string scaling_type(const WeightInfo& info) {
  const Quant& quant = info.quant;
  if (quant.is_none()) return "Unscaled<Value>";
  const ScaleLayout layout = scale_layout(info);
  const auto group_scale = type_of(quant.has_two_levels() ? quant.group_scale_format : quant.scale_format);
  return fmt::format(
      "Scaling<{}, {}, {}, ScaleLayout{{.first_byte = {}, .rows = {}, .k = k,\n"
      "      .has_row_scales = {}, .group_columns = {}, .group_scale_bytes = {}, .has_zero_points = {},\n"
      "      .has_columns = {}, .has_x_scale = {}}}>",
      type_of(quant.weights), type_of(quant.activations), group_scale, layout.first_byte, layout.rows,
      layout.has_row_scales, layout.group_columns, layout.group_scale_bytes, layout.has_zero_points,
      quant.group_ids,  // Products never read a permutation: they get x in the stored order.
      layout.has_x_scale);
}

std::string records_text(const WeightInfo& info) {
  const kernels::RecordLayout layout = record_layout(info);
  return fmt::format(
      "RecordLayout{{.keep = {}, .group = {}, .grain_columns = {}, .value_bits = {},\n"
      "      .position_bits = {}, .masked = {}, .groups = {}, .k = k, .run_words = {}}}",
      layout.keep, layout.group, layout.grain_columns, layout.value_bits, layout.position_bits, layout.masked,
      layout.groups, layout.run_words);
}

Decoder atom_decoder(const WeightInfo& info) {
  const kernels::AtomLayout layout = atom_layout(info);
  const std::string k = layout.k == info.k ? "k" : std::to_string(layout.k);
  if (info.quant.is_none()) {
    return {{"linear/atoms/atom_weights.cuh"},
            fmt::format("AtomWeights<Unscaled<Value>, AtomLayout{{.sparse = {}, .k = {}}}>", layout.sparse, k)};
  }
  return {{layout.is_coded() ? "linear/atoms/coded_weights.cuh" : "linear/atoms/atom_weights.cuh"},
          fmt::format("{}<{},\n      AtomLayout{{.sparse = {}, .k = {}, .value_bits = {}, .operand_bits = {},\n"
                      "      .group_columns = {}, .has_scales = {}, .has_zero_points = {}}}>",
                      layout.is_coded() ? "CodedWeights" : "AtomWeights", scaling_type(info), layout.sparse, k,
                      layout.value_bits, layout.operand_bits, layout.group_columns, layout.has_scales,
                      layout.has_zero_points)};
}

Decoder band_decoder(const WeightInfo& info) {
  const kernels::BandLayout layout = band_layout(info);
  const Decoder atoms = atom_decoder(info);
  return {{atoms.headers[0], "linear/bands/band_x.cuh"},
          fmt::format("BandWeights<{},\n      BandLayout{{.rows = {}, .keep = {}, .group = {}, .grain_columns = {},\n"
                      "      .k = k, .entry_columns = {}, .entries = {}, .bands = {}, .first_byte = {}}}>",
                      atoms.type, layout.rows, layout.keep, layout.group, layout.grain_columns, layout.entry_columns,
                      layout.entries, layout.bands, layout.first_byte)};
}

}  // namespace

void Decoder::add_to(Instantiation& code) const {
  code.includes.insert(code.includes.begin(), headers.begin(), headers.end());
  code.members.push_back(fmt::format("using Weights = {};", type));
}

Decoder decoder_of(const WeightInfo& info) {
  Decoder decoder = !is_in_atoms(info)
                        ? Decoder{{"linear/records/record_weights.cuh"},
                                  fmt::format("RecordWeights<{},\n      {}>", scaling_type(info), records_text(info))}
                    : is_in_bands(info) ? band_decoder(info)
                                        : atom_decoder(info);
  if (info.quant.quantises_x()) decoder.headers.insert(decoder.headers.begin(), "ptx/wgmma_8bit.cuh");
  if (!info.quant.is_none()) decoder.headers.emplace_back(info.quant.weights->device_header);
  return decoder;
}

Decoder tensor_decoder_of(const WeightInfo& info, int parts) {
  if (is_in_atoms(info)) return decoder_of(info);
  const auto named = [&](std::string_view type, std::string_view first = "Value") {
    return Decoder{{"linear/records/expansions.cuh"}, fmt::format("{}<{}, {}>", type, first, records_text(info))};
  };
  if (info.dtype == DType::fp32) return named("SplitRecords", std::to_string(parts));
  return fits_two_of_four(info) ? named("SparseRecords") : named("DenseRecords");
}

void describe_column_order(const WeightInfo& weight, Instantiation& code) {
  code.members.push_back(fmt::format("static constexpr bool permutes = {};", permutes_columns(weight)));
  if (permutes_columns(weight)) {
    code.members.push_back(
        fmt::format("static constexpr i64 columns_offset = {};", scale_layout(weight).columns_offset()));
  }
}

}  // namespace nmgen
