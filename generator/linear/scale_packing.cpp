#include "generator/linear/scale_packing.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/numbers/codecs.hpp"
#include "generator/linear/weight_layout.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;
using kernels::ScaleLayout;

/// One number's type. The layout widens some, exactly, to what a kernel computes with.
enum class Form { fp32, fp16, bf16, fp8, int8, uint8, int8_plus_8 };

Form form_of(DType dtype) { return dtype == DType::fp32 ? Form::fp32 : dtype == DType::fp16 ? Form::fp16 : Form::bf16; }
int size_of(Form form) { return form == Form::fp32 ? 4 : form == Form::fp16 || form == Form::bf16 ? 2 : 1; }

float read(const std::byte* at, Form form) {
  switch (form) {
    case Form::fp32:
      return load_float<Fp32>(at, 0);
    case Form::fp16:
      return load_float<Fp16>(at, 0);
    case Form::bf16:
      return load_float<Bf16>(at, 0);
    case Form::fp8:
      return load_float<Fp8>(at, 0);
    case Form::uint8:
      return load<uint8_t>(at, 0);
    default:
      return static_cast<float>(load<int8_t>(at, 0) - (form == Form::int8_plus_8 ? 8 : 0));
  }
}

void write(std::byte* at, Form form, float value) {
  switch (form) {
    case Form::fp32:
      return store(at, 0, value);
    case Form::fp16:
      return store(at, 0, Fp16::from_float(value));
    case Form::bf16:
      return store(at, 0, Bf16::from_float(value));
    case Form::fp8:
      return store(at, 0, Fp8::from_float(value));
    default:
      *at = static_cast<std::byte>(static_cast<int>(value) + (form == Form::int8_plus_8 ? 8 : 0));
  }
}

using Part = SharedBytes PackedWeight::*;

struct Entry {
  Part tensor;
  int64_t index;
  Form portable;
  int64_t offset;
  Form in_layout;
};

/// Calls `visit` with each place where the layout holds a scale or zero point of one row. Some have several.
template <class Visit>
void for_each_entry(const WeightInfo& info, const ScaleLayout& scales, int row, int64_t source, Visit visit) {
  const Quant& quant = info.quant;
  const bool has_two_levels = quant.has_two_levels();
  const int64_t own = info.scale_row(source);
  const int64_t first = own * info.scale_columns();
  const Part of_groups = has_two_levels ? &PackedWeight::group_scales : &PackedWeight::scales;
  const Form group_form = !has_two_levels                     ? form_of(parse_dtype(quant.scale_format->name))
                          : quant.activations == numbers::fp8 ? Form::fp8
                                                              : Form::uint8;

  if (scales.has_row_scales) {
    visit(Entry{&PackedWeight::scales, own, form_of(parse_dtype(quant.scale_format->name)),
                scales.row_scales_offset() + int64_t{4} * row, Form::fp32});
  }
  for (int group = 0; group < scales.groups(); ++group) {
    const int64_t place = scales.place(group, row);
    if (scales.group_scale_bytes > 0) {
      visit(Entry{of_groups, first + group, group_form, scales.group_scales_offset() + place * scales.group_scale_bytes,
                  group_form});
    }
    if (scales.has_zero_points) {
      visit(Entry{&PackedWeight::zero_points, first + group, Form::int8, scales.zero_points_offset() + place,
                  Form::int8});
    }
  }
  if (!is_in_atoms(info)) return;

  const AtomLayout atoms = atom_layout(info);
  for (int slot = 0; slot < atoms.steps() * atoms.groups(); ++slot) {
    const int64_t group = int64_t{slot} * atoms.columns() / atoms.groups() / scales.group_columns;
    if (group >= scales.groups()) return;
    const int64_t atom = atoms.atom_offset(row / AtomLayout::rows, slot / atoms.groups());
    const int64_t scale = atom + atoms.scale_offset(row % AtomLayout::rows, slot % atoms.groups());
    if (atoms.has_scales)
      visit(Entry{of_groups, first + group, group_form, scale, group_form == Form::fp8 ? Form::fp16 : group_form});
    if (atoms.has_zero_points) {
      const int64_t zero_point = atom + atoms.zero_point_offset(row % AtomLayout::rows, slot % atoms.groups());
      visit(Entry{&PackedWeight::zero_points, first + group, Form::int8, zero_point, form_of(info.dtype)});
    } else if (quant.zero_points) {
      visit(Entry{&PackedWeight::zero_points, first + group, Form::int8, scale + 1, Form::int8_plus_8});
    }
  }
}

template <class Visit>
void for_each_entry(const WeightInfo& given, bool gated, Visit visit) {
  if (given.quant.is_none()) return;
  const WeightInfo info = laid_out(given, gated);
  const ScaleLayout scales = scale_layout(info);
  for (int row = 0; row < info.n; ++row) for_each_entry(info, scales, row, source_row(info, gated, row), visit);
}

SharedBytes copy_of(std::span<const std::byte> bytes) { return SharedBytes::own({bytes.begin(), bytes.end()}); }

}  // namespace

std::vector<int32_t> atom_columns(const PackedWeight& weight) {
  if (!weight.info.quant.group_ids || !permutes_columns(weight.info)) return {};
  std::vector<int32_t> columns(weight.info.k);
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, {},
                           [&](int32_t column) { return load<int32_t>(weight.group_ids.bytes.data(), column); });
  return columns;
}

int padding_code(const PackedWeight& weight, int64_t row) {
  if (!weight.info.quant.has_two_levels() || !weight.info.quant.zero_points) return 0;
  return load<int8_t>(weight.zero_points.bytes.data(), (row + 1) * weight.info.scale_columns() - 1);
}

void write_scales(const PackedWeight& weight, bool gated, std::span<const int32_t> columns,
                  std::span<std::byte> layout) {
  for_each_entry(weight.info, gated, [&](const Entry& entry) {
    const std::byte* from = (weight.*entry.tensor).bytes.data() + entry.index * size_of(entry.portable);
    write(&layout[entry.offset], entry.in_layout, read(from, entry.portable));
  });
  const ScaleLayout scales = scale_layout(laid_out(weight.info, gated));
  const SharedBytes& table = weight.info.permuted ? weight.permutation : weight.group_ids;
  std::ranges::copy(columns.empty() ? table.bytes : std::as_bytes(columns), layout.begin() + scales.columns_offset());
  std::ranges::copy(weight.input_scale.bytes, layout.begin() + scales.x_scale_offset());
}

void read_scales(std::span<const std::byte> layout, bool gated, PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  std::array<std::pair<Part, std::vector<std::byte>>, 3> tensors = {
      {{&PackedWeight::scales, std::vector<std::byte>(info.scale_bytes())},
       {&PackedWeight::group_scales, std::vector<std::byte>(info.group_scale_bytes())},
       {&PackedWeight::zero_points, std::vector<std::byte>(info.zero_point_bytes())}}};
  for_each_entry(info, gated, [&](const Entry& entry) {
    auto& bytes = std::ranges::find(tensors, entry.tensor, [](const auto& pair) { return pair.first; })->second;
    write(&bytes[entry.index * size_of(entry.portable)], entry.portable, read(&layout[entry.offset], entry.in_layout));
  });
  for (auto& [tensor, bytes] : tensors) weight.*tensor = SharedBytes::own(std::move(bytes));

  const ScaleLayout scales = scale_layout(laid_out(info, gated));
  if (scales.has_x_scale) weight.input_scale = copy_of(layout.subspan(scales.x_scale_offset(), sizeof(float)));
  if (!scales.has_columns) return;
  const auto table = layout.subspan(scales.columns_offset(), info.k * sizeof(int32_t));
  if (info.permuted) {
    weight.permutation = copy_of(table);
    return;
  }
  std::vector<std::byte> ids(table.begin(), table.end());
  for (int column = 0; permutes_columns(info) && column < info.k; ++column) {
    store<int32_t>(ids.data(), load<int32_t>(table.data(), column), column / info.quant.group);
  }
  weight.group_ids = SharedBytes::own(std::move(ids));
}

}  // namespace nmgen
