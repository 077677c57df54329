#include "layouts/records.hpp"

#include <bit>
#include <numeric>

#include <fmt/core.h>

#include "linear/gradient/arguments.cuh"

namespace nmgen {
namespace {

using kernels::RecordLayout;

/// A run holds whole spans, and is a load of 16 bytes where it can be.
int run_words(const RecordLayout& layout) {
  const int span_bits = layout.span_values() * layout.value_bits;
  const int words = span_bits == 0 ? layout.value_words() : std::lcm(span_bits, 128) / 32;
  return layout.value_words() % words == 0 ? words : layout.value_words();
}

RecordLayout records_of(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  RecordLayout layout{pattern.keep,           pattern.group,      pattern.grain_columns, info.value_bits(),
                      metadata_bits(pattern), uses_mask(pattern), /*groups=*/1,          static_cast<int>(info.k)};
  // A record must fit in registers a few times over. It should also fill two wide loads, and waste little on rounding
  // up to whole words.
  const auto is_wasteful = [&] {
    const int used_bits = layout.values() * layout.value_bits + layout.groups * layout.position_bits;
    return 32 * layout.words() > 1.03 * used_bits;
  };
  const auto is_small = [&] { return layout.words() < 8 || (layout.words() <= 16 && is_wasteful()); };
  if (!Records::suit_tensor_cores(info)) {
    while (layout.columns() < info.k && is_small()) layout.groups *= 2;
    return layout;
  }
  const int widest = info.dtype == DType::fp32 ? 64 : 128;  // A tile of x holds fewer columns of fp32.
  while (2 * layout.columns() <= (is_small() ? widest : RecordLayout::span_columns)) layout.groups *= 2;
  layout.run_words = run_words(layout);
  return layout;
}

/// A warp on the CUDA cores takes two strips.
int64_t padded_rows(const WeightInfo& info) { return round_up(info.n, kernels::warp_size); }

std::string text_of(const RecordLayout& layout) {
  return fmt::format(
      "RecordLayout{{.keep = {}, .group = {}, .grain_columns = {}, .value_bits = {},\n"
      "      .position_bits = {}, .masked = {}, .groups = {}, .k = k, .run_words = {}}}",
      layout.keep, layout.group, layout.grain_columns, layout.value_bits, layout.position_bits, layout.masked,
      layout.groups, layout.run_words);
}

/// One of the three in templates/linear/records/expansions.cuh.
Decoder expansion_of(const LinearSpec& spec, const RecordLayout& layout) {
  const int spans = layout.atom_spans();
  const bool fills_spans = layout.columns() == layout.spans() * RecordLayout::span_columns;
  const int index_instructions = layout.masked ? 0 : 7 * layout.groups * layout.keep / layout.spans();
  TensorStep step{.steps = layout.atoms(),
                  .columns = spans * RecordLayout::span_columns,
                  .atom_bytes = layout.atom_records() * layout.chunk_bytes(),
                  .x_tiles = spans / 2,
                  .k_blocks = spans / 2,
                  .operand_bytes = 2,
                  .products = 2 * spans,
                  .x_form = fills_spans ? XForm::rows : XForm::spread,
                  .atom_registers = 12,
                  .expanded_registers = 16,
                  .expansion_instructions = spans * (72.0 + index_instructions),
                  .expansion_loads = spans * 24.0};
  std::string type = "DenseRecords<Value";
  if (spec.weight.dtype == DType::fp32) {
    const int parts = spec.split_parts();
    type = fmt::format("SplitRecords<{}", parts);
    step.x_tiles = spans * layout.split_span_columns(parts) / 64;
    step.k_blocks = spans;
    step.products = spans * parts * (parts + 1);
    step.x_form = XForm::spread;
    step.expanded_registers = 8 * parts;
    step.expansion_instructions = spans * (30.0 + 40 * parts + index_instructions);
  } else if (layout.keep <= 2 && layout.grain_columns == 1 && layout.group >= 4 &&
             std::has_single_bit(static_cast<unsigned>(layout.group)) && layout.spans() > 1) {
    type = "SparseRecords<Value";
    step.products = spans;
    step.expanded_registers = 8;
    step.expansion_instructions = spans * 55.0;
    step.expansion_loads = spans * 6.0;
  }
  step.x_columns = step.x_form == XForm::spread ? int64_t{step.steps} * step.x_tiles * 64 : layout.k;
  return {{"linear/records/expansions.cuh"}, fmt::format("{}, {}>", type, text_of(layout)), step, layout};
}

/// A part is at most a lane's half of a tile, and has one scale where it can.
Decoder scattering_of(const Decoder& in_place, int scale_columns) {
  constexpr int part_values = 32;
  const RecordLayout& layout = in_place.records;
  const int group_values = layout.keep * layout.grain_columns;
  const int columns = std::gcd(kernels::scattered_columns / 2, scale_columns);
  const unsigned fitting = std::clamp(
      std::min(columns / (layout.group * layout.grain_columns), part_values / group_values), 1, layout.groups);
  const int groups = group_values > 2 * part_values ? 0 : static_cast<int>(std::bit_floor(fitting));
  return {{"linear/gradient/scattered_records.cuh"},
          fmt::format("ScatteredRecords<{}, {}, {}>", in_place.type, groups,
                      values_per_load(layout, groups > 0 ? groups * group_values : layout.grain_columns))};
}

bool has_aligned_vectors(const RecordLayout& layout, int words) {
  for (int row = 0; row < RecordLayout::rows; ++row) {
    for (int word = 0; word < layout.value_words(); ++word) {
      const int first = layout.word_offset(row, word - word % words);
      if (first % (4 * words) != 0 || layout.word_offset(row, word) != first + 4 * (word % words)) return false;
    }
  }
  return true;
}

}  // namespace

bool Records::suit_tensor_cores(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  return info.quant.is_none() && pattern.grain_columns <= RecordLayout::span_columns && width_of(pattern) <= 128;
}

Records::Records(const LinearSpec& spec)
    : StripLayout(spec, {.rows = padded_rows(spec.weight),
                         .bytes = records_of(spec.weight).chunk_offset(padded_rows(spec.weight) / strip_rows, 0)}),
      records_(records_of(spec.weight)) {
  const Decoder in_place{.headers = {"linear/records/record_weights.cuh"},
                         .type = fmt::format("RecordWeights<{},\n      {}>", scaling_type(), text_of(records_)),
                         .records = records_};
  give(Access::scalar, in_place);
  if (!spec.weight.quant.quantises_x()) give(Access::gather, in_place);
  give(Access::scattered, scattering_of(in_place, spec.weight.quant.group));
  if (!suit_tensor_cores(spec.weight) || spec.multiplies(Fp32Products::exact)) return;
  give(Access::tensor, expansion_of(spec, records_));
}

Records::Grid Records::grid() const {
  Grid grid{spec_.weight,
            padded_rows(spec_.weight) / strip_rows,
            records_.stored_steps(),
            records_.groups,
            records_.chunk_bytes(),
            4};
  for (int row = 0; row < strip_rows; ++row) {
    int word = 0;
    const auto cut = [&](int bits, std::vector<Piece>& pieces) {
      for (; bits > 0; bits -= 32) pieces.push_back({std::min(32, bits), records_.word_offset(row, word++)});
    };
    cut(records_.values() * records_.value_bits, grid.values[row]);
    cut(records_.groups * records_.position_bits, grid.metadata[row]);
  }
  return grid;
}

std::vector<LayoutJob> Records::value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const {
  return {kernels::WriteRecords{padded_rows(spec_.weight) * records_.stored_steps(), rows, records_, to}};
}

int values_per_load(const RecordLayout& layout, int multiple) {
  if (32 % layout.value_bits != 0) return std::gcd(multiple, 4);
  int values = std::gcd(multiple, 128 / layout.value_bits);
  while (values * layout.value_bits > 32 && !has_aligned_vectors(layout, values * layout.value_bits / 32)) values /= 2;
  return values;
}

int part_registers(const RecordLayout& layout, int values, int load_values, int groups) {
  const int load_words = 32 % layout.value_bits != 0 ? 2 : kernels::ceil_div(load_values * layout.value_bits, 32);
  return values / load_values * load_words + kernels::ceil_div(groups * layout.position_bits + 31, 32);
}

}  // namespace nmgen
