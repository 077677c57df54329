// Which layout a layer has, and the scales that follow the values in all of them.
#include "layouts/layout.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "formats/weight/loosening.hpp"
#include "formats/weight/sparsity.hpp"
#include "formats/weight/unstructured.hpp"
#include "formats/weight/wide_rows.hpp"
#include "layouts/bands.hpp"
#include "layouts/bitmaps.hpp"
#include "layouts/records.hpp"
#include "support/bytes.hpp"

namespace nmgen {
namespace {

bool is_in_bands(const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  const Quant& quant = info.quant;
  if (info.dtype == DType::fp32 || pattern.grain_rows % TensorStep::rows != 0) return false;
  if (!quant.is_none()) return quant.weights == numbers::int8 && quant.activations == numbers::int8 && quant.group == 0;
  // Each band reads its own columns of x from L2. Where that comes to more than a dense product's tiles read, the
  // weight is better left in records and multiplied as if it were dense.
  const int sharing_rows = std::gcd(pattern.grain_rows, 128);
  const bool reads_less =
      128 * pattern.keep < sharing_rows * pattern.group || (sharing_rows == 128 && 2 * pattern.keep == pattern.group);
  return reads_less || pattern.grain_columns >= 16 || !Records::suit_tensor_cores(info);
}

bool is_in_atoms(const WeightInfo& info) {
  const Quant& quant = info.quant;
  const bool suits_pattern = info.pattern == Pattern{} || (info.pattern == two_of_four && !quant.group_ids);
  return suits_pattern && Atoms::suit_numbers(info);
}

WeightInfo under(const Pattern& pattern, WeightInfo info) {
  info.permuted |= takes_evens_first(info.pattern, pattern);
  info.pattern = pattern;
  return info;
}

/// Only `quantise_x` could take outliers out of reordered columns, and it does not.
bool suits_sparse_atoms(const WeightInfo& info) {
  const bool can_reorder = info.k % 8 == 0 && info.quant.outliers == 0;
  return info.pattern.has_groups() && is_in_atoms(under(two_of_four, info)) &&
         (fits_two_of_four(info.pattern) || (fits_evens_first(info.pattern) && can_reorder));
}

/// The pattern that takes a weight to the tensor cores, if it is not in bands.
Pattern pattern_to_hold(const WeightInfo& info) {
  const Pattern& own = info.pattern;
  if (is_in_atoms(info)) return own;
  if (!is_in_atoms(under({}, info))) return own.is_unstructured ? Pattern{} : own;
  const bool is_sparse = suits_sparse_atoms(info);
  const bool fills_sparse_atoms = is_sparse && 2 * own.keep >= own.group;
  if (own.has_groups() && Records::suit_tensor_cores(info) && !fills_sparse_atoms) return own;
  const WeightInfo squeezed = under(unstructured_around(info), info);
  const double atom_bits = is_sparse ? info.value_bits() / 2.0 + 1 : info.value_bits();
  if (Bitmaps::can_hold(squeezed) && pays_for_expanding(squeezed, atom_bits)) return squeezed.pattern;
  return is_sparse ? two_of_four : Pattern{};
}

std::shared_ptr<Layout> layout_holding(const LinearSpec& held) {
  if (held.weight.pattern.is_unstructured) return std::make_shared<Bitmaps>(held);
  if (is_in_atoms(held.weight)) return std::make_shared<Atoms>(held);
  return std::make_shared<Records>(held);
}

const NumberFormat* group_scale_format(const Quant& quant) {
  return quant.has_two_levels() ? quant.group_scale_format : quant.scale_format;
}

/// Of a part's numbers in the portable form.
const NumberFormat* format_of(SharedBytes PackedWeight::*part, const Quant& quant) {
  return part == &PackedWeight::zero_points ? numbers::int8
         : part == &PackedWeight::scales    ? quant.scale_format
                                            : quant.group_scale_format;
}

void convert(const std::byte* from, const NumberFormat* was, std::byte* to, const NumberFormat* becomes, float added) {
  float value = 0;
  was->decode(from, {&value, 1});
  if (added != 0) value += added;  // Adding zero would lose the sign of -0.
  becomes->encode({&value, 1}, to);
}

}  // namespace

std::shared_ptr<const Layout> Layout::of(const LinearSpec& spec) {
  spec.require_valid();
  if (!spec.weight.quant.has_wide_rows()) return chosen_for(spec);
  LinearSpec whole_codes = spec;
  whole_codes.weight.quant.wide_percent = 0;
  const std::shared_ptr<Layout> layout = chosen_for(whole_codes);
  const std::shared_ptr<Layout> low = chosen_for({.weight = low_info(spec.weight), .fp32 = spec.fp32});
  low->holds_low_codes_ = true;
  layout->wide_rows_ = WideRowsLayout(spec, layout->bytes(), low);
  layout->layer_.weight.quant = spec.weight.quant;
  layout->decoders_[static_cast<int>(Access::transposed)].reset();  // Only a scattered tile can take in low codes.
  return layout;
}

std::shared_ptr<Layout> Layout::chosen_for(const LinearSpec& spec) {
  LinearSpec seen = spec;
  if (spec.gated && is_in_bands(spec.weight)) seen.weight.pattern.grain_rows = 1;
  if (is_in_bands(seen.weight)) return std::make_shared<Bands>(seen);
  LinearSpec held = seen;
  held.weight = under(pattern_to_hold(seen.weight), seen.weight);
  std::shared_ptr<Layout> layout = layout_holding(held);
  layout->layer_ = seen;
  if (layout->takes_only_evens_first() && !seen.weight.quant.quantises_x()) {
    Decoder decoder = *layout->decoder(Access::tensor);
    decoder.type = fmt::format("EvensFirst<{}>", decoder.type);
    layout->decoders_[static_cast<int>(Access::unstaged)] = std::move(decoder);
  }
  return layout;
}

Layout::Layout(const LinearSpec& spec, const Extent& extent)
    : spec_(spec),
      layer_(spec),
      sorts_groups_(extent.holds_groups && spec.weight.quant.group_ids),
      normalised_(extent.normalised) {
  const WeightInfo& info = spec.weight;
  const Quant& quant = info.quant;
  const bool has_group_scales =
      quant.scales == ScaleShape::block || (quant.scales == ScaleShape::group && !extent.holds_groups);
  scales_ = {.first_byte = extent.bytes,
             .rows = static_cast<int>(extent.rows),
             .k = static_cast<int>(info.k),
             .has_row_scales = !quant.is_none() && (quant.group == 0 || quant.has_two_levels() || normalised_),
             .group_columns = quant.group > 0 ? quant.group : static_cast<int>(info.k),
             .group_scale_bytes = has_group_scales ? group_scale_format(quant)->bits / 8 : 0,
             .has_zero_points = quant.zero_points && !extent.holds_groups,
             .has_columns = quant.group_ids || info.permuted,
             .has_x_scale = quant.static_activations,
             .is_normalised = normalised_.has_value(),
             .shares_scales = quant.scales == ScaleShape::block && (!spec.gated || info.n % TensorStep::rows == 0)};
}

LinearSpec Layout::twin() const {
  LinearSpec spec = layer_;
  if (!takes_only_evens_first()) spec.weight.pattern = held_pattern();
  if (spec.weight.pattern != layer_.weight.pattern) return spec;
  Quant& quant = spec.weight.quant;
  quant.zero_points = quant.group_ids = quant.static_activations = false;
  if (quant.scales == ScaleShape::tensor) quant.scales = ScaleShape::channel;
  return spec;
}

kernels::NormaliseScales Layout::normaliser(void* bytes) const {
  if (!normalised_) return {};
  return {spec_.weight.n, *normalised_, scales_, static_cast<kernels::u8*>(bytes)};
}

void Layout::give(Access access, Decoder decoder) {
  const Quant& quant = spec_.weight.quant;
  for (const NumberFormat* format : {quant.weights, quant.activations, group_scale_format(quant)}) {
    if (format != nullptr && !format->device_header.empty()) decoder.headers.emplace_back(format->device_header);
  }
  decoders_[static_cast<int>(access)] = std::move(decoder);
}

std::string Layout::scaling_type() const {
  const Quant& quant = spec_.weight.quant;
  if (quant.is_none()) return "Unscaled<Value>";
  return fmt::format(
      "Scaling<{}, {}, {}, ScaleLayout{{.first_byte = {}, .rows = {}, .k = k,\n"
      "      .has_row_scales = {}, .group_columns = {}, .group_scale_bytes = {}, .has_zero_points = {},\n"
      "      .has_columns = {}, .has_x_scale = {}, .is_normalised = {}, .shares_scales = {}}}>",
      quant.weights->device_type, quant.quantises_x() ? quant.activations->device_type : "Value",
      group_scale_format(quant)->device_type, scales_.first_byte, scales_.rows, scales_.has_row_scales,
      scales_.group_columns, scales_.group_scale_bytes, scales_.has_zero_points,
      quant.group_ids,  // Products never read a permutation: they get x in the stored order.
      scales_.has_x_scale, scales_.is_normalised, scales_.shares_scales);
}

std::vector<int32_t> Layout::sorted_columns(const PackedWeight& weight) const {
  if (!sorts_groups_) return {};
  std::vector<int32_t> columns(weight.info.k);
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, {},
                           [&](int32_t column) { return load<int32_t>(weight.group_ids.bytes.data(), column); });
  return columns;
}

/// Calls `visit(slot, format, byte)` for each place that holds a scale or zero point, with that number's format and
/// first byte in the portable form. Some numbers have several places.
template <class Visit>
void Layout::for_each_slot(Visit visit) const {
  const WeightInfo& info = spec_.weight;
  const Quant& quant = info.quant;
  if (quant.is_none()) return;
  const auto of_groups = quant.has_two_levels() ? &PackedWeight::group_scales : &PackedWeight::scales;
  std::vector<ScaleSlot> slots;
  for (int row = 0; row < info.n; ++row, slots.clear()) {
    const int64_t own = info.scale_row(source_row(row));
    const int64_t first = own * info.scale_columns();
    if (scales_.has_row_scales && (quant.has_two_levels() || !scales_.is_normalised)) {
      slots.push_back({&PackedWeight::scales, own, scales_.row_scales_offset() + int64_t{4} * row, numbers::fp32});
    }
    for (int group = 0; group < scales_.groups(); ++group) {
      const int64_t place = scales_.place(group, row);
      if (scales_.group_scale_bytes > 0) {
        slots.push_back({of_groups, first + group, scales_.group_scales_offset() + place * scales_.group_scale_bytes,
                         group_scale_format(quant)});
      }
      if (scales_.has_zero_points) {
        slots.push_back(
            {&PackedWeight::zero_points, first + group, scales_.zero_points_offset() + place, numbers::int8});
      }
    }
    add_slots(row, first, slots);
    for (const ScaleSlot& slot : slots) {
      const NumberFormat* format = format_of(slot.part, quant);
      visit(slot, format, format->row_bytes(slot.index));
    }
  }
}

bool Layout::keeps_positions() const { return loses_metadata(layer_.weight.pattern, spec_.weight.pattern); }

int64_t Layout::positions_bytes() const {
  return keeps_positions() ? round_up(layer_.weight.bands() * layer_.weight.metadata_row_bytes(), 16) : 0;
}

std::vector<std::byte> Layout::write(const PackedWeight& weight) const {
  std::vector<std::byte> to = write_held(loosens() ? loosened(weight, spec_.weight.pattern) : weight);
  if (keeps_positions()) std::ranges::copy(weight.metadata.bytes, to.begin() + scales_.end_offset());
  if (wide_rows_) wide_rows_->write(weight, to);
  return to;
}

std::vector<std::byte> Layout::write_held(const PackedWeight& weight) const {
  std::vector<std::byte> to(bytes());
  write_values(weight, to);
  for_each_slot([&](const ScaleSlot& slot, const NumberFormat* format, int64_t byte) {
    convert(&(weight.*slot.part).bytes[byte], format, &to[slot.offset], slot.format, slot.added);
  });
  const kernels::NormaliseScales normalise = normaliser(to.data());
  for (int64_t row = 0; row < normalise.count; ++row) normalise(row);
  std::ranges::copy(held_tables(weight), to.begin() + scales_.x_scale_offset());
  return to;
}

std::vector<std::byte> Layout::tables(const PackedWeight& weight) const {
  return held_tables(loosens() ? shared_parts_under(weight, spec_.weight.pattern) : weight);
}

std::vector<std::byte> Layout::held_tables(const PackedWeight& weight) const {
  std::vector<std::byte> to(scales_.end_offset() - scales_.x_scale_offset());
  std::ranges::copy(weight.input_scale.bytes, to.begin());
  const std::vector<int32_t> sorted = sorted_columns(weight);
  const SharedBytes& table = weight.info.permuted ? weight.permutation : weight.group_ids;
  std::ranges::copy(sorts_groups_ ? std::as_bytes(std::span(sorted)) : table.bytes,
                    to.begin() + (scales_.columns_offset() - scales_.x_scale_offset()));
  return to;
}

int64_t Layout::loosened_bytes() const {
  const WeightInfo& held = spec_.weight;
  if (!loosens() || !layer_.weight.pattern.has_groups()) return 0;
  return round_up(held.n * (held.value_row_bytes() + held.metadata_row_bytes()), 16);
}

int64_t Layout::scratch_bytes() const { return loosened_bytes() + value_scratch_bytes(); }

std::vector<LayoutJob> Layout::jobs(kernels::LayoutRows rows, kernels::u8* to) const {
  std::vector<LayoutJob> all;
  if (loosened_bytes() > 0) {
    const WeightInfo& held = spec_.weight;
    const kernels::PortableWeight own = rows.weight;
    rows.weight.pattern = sparsity_of(held.pattern, held.k);
    rows.weight.values_per_row = static_cast<int>(held.values_per_row());
    rows.weight.value_row_bytes = held.value_row_bytes();
    rows.weight.metadata_row_bytes = held.metadata_row_bytes();
    rows.weight.values = rows.scratch;
    rows.weight.metadata = rows.scratch + held.n * held.value_row_bytes();
    rows.scratch += loosened_bytes();
    all.emplace_back(kernels::LoosenRuns{held.n * ceil_div(held.k, kernels::LoosenRuns::run_columns), own, rows.weight,
                                         rows.group_ids, takes_evens_first(layer_.weight.pattern, held.pattern)});
  }
  std::ranges::copy(value_jobs(rows, to), std::back_inserter(all));
  if (scales_.x_scale_offset() > scales_.first_byte) {
    all.emplace_back(kernels::WriteScales{spec_.weight.n * scales_.groups(), rows, scales_, to});
  }
  all.emplace_back(normaliser(to));
  return all;
}

PackedWeight Layout::read(std::span<const std::byte> bytes, const WeightInfo& info) const {
  const int64_t positions = keeps_positions() ? info.bands() * info.metadata_row_bytes() : 0;
  PackedWeight weight = read_held(bytes, loosens() ? spec_.weight : info);
  if (loosens()) weight = tightened(weight, info, bytes.subspan(scales_.end_offset(), positions));
  if (wide_rows_) wide_rows_->read(bytes, weight);
  return weight;
}

PackedWeight Layout::read_held(std::span<const std::byte> bytes, const WeightInfo& info) const {
  std::vector<std::byte> plain;
  if (normalised_) {
    plain.assign(bytes.begin(), bytes.end());
    for (int64_t row = 0; row < info.n; ++row) normaliser(plain.data()).undo(row);
    bytes = plain;
  }
  std::vector<std::byte> scales(info.scale_bytes());
  std::vector<std::byte> group_scales(info.group_scale_bytes());
  std::vector<std::byte> zero_points(info.zero_point_bytes());
  for_each_slot([&](const ScaleSlot& slot, const NumberFormat* format, int64_t byte) {
    auto& part = slot.part == &PackedWeight::scales        ? scales
                 : slot.part == &PackedWeight::zero_points ? zero_points
                                                           : group_scales;
    convert(&bytes[slot.offset], slot.format, &part[byte], format, -slot.added);
  });
  PackedWeight weight{.info = info,
                      .scales = SharedBytes::own(std::move(scales)),
                      .group_scales = SharedBytes::own(std::move(group_scales)),
                      .zero_points = SharedBytes::own(std::move(zero_points))};
  if (scales_.has_x_scale)
    weight.input_scale = SharedBytes::copy_of(bytes.subspan(scales_.x_scale_offset(), sizeof(float)));
  if (scales_.has_columns) {
    const auto stored = bytes.subspan(scales_.columns_offset(), info.k * sizeof(int32_t));
    std::vector<std::byte> table(stored.begin(), stored.end());
    for (int column = 0; sorts_groups_ && column < info.k; ++column) {
      store<int32_t>(table.data(), load<int32_t>(stored.data(), column), column / info.quant.group);
    }
    (info.permuted ? weight.permutation : weight.group_ids) = SharedBytes::own(std::move(table));
  }
  read_values(bytes, weight);
  return weight;
}

}  // namespace nmgen
