#include "generator/linear/weight_layout.hpp"

#include <bit>
#include <numeric>

#include "formats/weight/packed_weight.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;
using kernels::RecordLayout;
using kernels::ScaleLayout;

constexpr int piece_bytes = 16;

/// A tile of x holds fewer columns of fp32.
int widest_record(const WeightInfo& info) { return info.dtype == DType::fp32 ? 64 : 128; }

/// A run holds whole spans, and is a load of 16 bytes where it can be.
int run_words(const RecordLayout& layout) {
  const int span_bits = layout.span_values() * layout.value_bits;
  const int words = span_bits == 0 ? layout.value_words() : std::lcm(span_bits, 8 * piece_bytes) / 32;
  return layout.value_words() % words == 0 ? words : layout.value_words();
}

}  // namespace

bool is_in_bands(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  const Quant& quant = info.quant;
  if (info.dtype == DType::fp32 || pattern.grain_rows % AtomLayout::rows != 0) return false;
  if (!quant.is_none()) return quant.weights == numbers::int8 && quant.activations == numbers::int8 && quant.group == 0;
  // Each band reads its own columns of x from L2. Where that comes to more than a dense product's tiles read, the
  // weight is better left in records and multiplied as if it were dense.
  const int sharing_rows = std::gcd(pattern.grain_rows, 128);
  const bool reads_less =
      128 * pattern.keep < sharing_rows * pattern.group || (sharing_rows == 128 && 2 * pattern.keep == pattern.group);
  return reads_less || pattern.grain_columns >= piece_bytes || !has_tensor_records(info);
}

bool is_in_atoms(const WeightInfo& info) {
  if (is_in_bands(info)) return true;
  const Quant& quant = info.quant;
  const bool suits_pattern = info.pattern == Pattern{} || (info.pattern == two_of_four && !quant.group_ids);
  const bool suits_scales =
      quant.scales != ScaleShape::group || quant.has_two_levels() || quant.scale_format == format_of(info.dtype);
  return info.dtype != DType::fp32 && suits_pattern && suits_scales;
}

bool permutes_columns(const WeightInfo& info) { return info.permuted || (is_in_atoms(info) && info.quant.group_ids); }

bool has_tensor_records(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  return info.quant.is_none() && pattern.grain_columns <= RecordLayout::span_columns &&
         pattern.group * pattern.grain_columns <= 128;
}

bool fits_two_of_four(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  return info.dtype != DType::fp32 && pattern.keep <= 2 && pattern.grain_columns == 1 && pattern.group >= 4 &&
         std::has_single_bit(static_cast<unsigned>(pattern.group)) && record_layout(info).spans() > 1;
}

WeightInfo laid_out(WeightInfo info, bool gated) {
  if (gated && is_in_bands(info)) info.pattern.grain_rows = 1;
  return info;
}

WeightInfo condensed(WeightInfo info) {
  if (!is_in_bands(info)) return info;
  info.k = info.values_per_row();
  info.pattern = {};
  return info;
}

XForm x_form(const WeightInfo& info) {
  if (is_in_bands(info)) return band_layout(info).entry_columns == 1 ? XForm::transposed : XForm::rows;
  if (is_in_atoms(info) || !has_tensor_records(info)) return XForm::rows;
  const RecordLayout layout = record_layout(info);
  const bool fills_spans = layout.columns() == layout.spans() * RecordLayout::span_columns;
  return info.dtype != DType::fp32 && fills_spans ? XForm::rows : XForm::spread;
}

int64_t spread_columns(const WeightInfo& info, int parts) {
  const RecordLayout layout = record_layout(info);
  const int span_columns = info.dtype == DType::fp32 ? layout.split_span_columns(parts) : RecordLayout::span_columns;
  return int64_t{layout.atoms()} * layout.atom_spans() * span_columns;
}

int operand_bytes(const WeightInfo& info) { return info.quant.quantises_x() ? 1 : size_of(info.dtype); }

AtomLayout atom_layout(const WeightInfo& info) {
  const WeightInfo stored = condensed(info);
  AtomLayout layout{!stored.pattern.is_dense(), static_cast<int>(stored.k), info.value_bits(), 8 * operand_bytes(info)};
  layout.has_scales = info.quant.scales == ScaleShape::group;
  layout.has_zero_points = info.quant.zero_points && !info.quant.has_two_levels();
  if (layout.has_scales) layout.group_columns = info.quant.group;
  return layout;
}

RecordLayout record_layout(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  RecordLayout layout{pattern.keep,           pattern.group,      pattern.grain_columns, info.value_bits(),
                      position_bits(pattern), uses_mask(pattern), /*groups=*/1,          static_cast<int>(info.k)};
  // A record must fit in registers a few times over. It should also fill two wide loads, and waste little on rounding
  // up to whole words.
  const auto is_wasteful = [&] {
    const int used_bits = layout.values() * layout.value_bits + layout.groups * layout.position_bits;
    return 32 * layout.words() > 1.03 * used_bits;
  };
  const auto is_small = [&] { return layout.words() < 8 || (layout.words() <= 16 && is_wasteful()); };
  if (!has_tensor_records(info)) {
    while (layout.columns() < info.k && is_small()) layout.groups *= 2;
    return layout;
  }
  while (2 * layout.columns() <= (is_small() ? widest_record(info) : RecordLayout::span_columns)) layout.groups *= 2;
  layout.run_words = run_words(layout);
  return layout;
}

kernels::BandLayout band_layout(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  const AtomLayout atoms = atom_layout(info);
  const int piece_columns = piece_bytes / operand_bytes(info);
  const int entry_columns = pattern.grain_columns % piece_columns == 0 ? piece_columns : 1;
  return {.rows = pattern.grain_rows,
          .keep = pattern.keep,
          .group = pattern.group,
          .grain_columns = pattern.grain_columns,
          .k = static_cast<int>(info.k),
          .entry_columns = entry_columns,
          .entries = atoms.steps() * (atoms.columns() / entry_columns),
          .bands = static_cast<int>(info.position_rows()),
          .first_byte = atoms.atom_offset(ceil_div(info.n, AtomLayout::rows), 0)};
}

int64_t layout_rows(const WeightInfo& info) {
  return round_up(info.n, is_in_atoms(info) ? AtomLayout::rows : kernels::warp_size);
}

ScaleLayout scale_layout(const WeightInfo& info) {
  const Quant& quant = info.quant;
  const bool in_atoms = is_in_atoms(info);
  const int64_t rows = layout_rows(info);
  const bool has_group_scales = quant.scales == ScaleShape::block || (quant.scales == ScaleShape::group && !in_atoms);
  const int64_t first_byte = is_in_bands(info)
                                 ? band_layout(info).entry_offset(static_cast<int>(info.position_rows()), 0)
                             : in_atoms ? atom_layout(info).atom_offset(rows / AtomLayout::rows, 0)
                                        : record_layout(info).chunk_offset(rows / RecordLayout::rows, 0);
  return {.first_byte = first_byte,
          .rows = static_cast<int>(rows),
          .k = static_cast<int>(info.k),
          .has_row_scales = !quant.is_none() && (quant.group == 0 || quant.has_two_levels()),
          .group_columns = quant.group > 0 ? quant.group : static_cast<int>(info.k),
          .group_scale_bytes = !has_group_scales        ? 0
                               : quant.has_two_levels() ? 1
                                                        : quant.scale_format->bits / 8,
          .has_zero_points = quant.zero_points && !in_atoms,
          .has_columns = quant.group_ids || info.permuted,
          .has_x_scale = quant.static_activations};
}

int64_t layout_bytes(const WeightInfo& info) { return scale_layout(info).end_offset(); }

}  // namespace nmgen
