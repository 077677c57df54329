#include "layouts/atoms.hpp"

#include <fmt/core.h>

#include "support/bytes.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;

// No field crosses a byte.
unsigned field(const std::byte* bytes, int64_t bit, int bits) {
  return std::to_integer<unsigned>(bytes[bit >> 3]) >> (bit & 7) & ((1U << bits) - 1);
}

void add_field(std::byte* bytes, int64_t bit, unsigned value) {
  bytes[bit >> 3] |= static_cast<std::byte>(value << (bit & 7));
}

/// Moves one row's codes between the portable form and a strip of coded atoms. What it writes must start as zeros.
class CodeMover {
 public:
  /// Where `columns` is not empty, the atoms' column c is the weight's `columns[c]`.
  CodeMover(const AtomLayout& layout, const WeightInfo& info, std::vector<int32_t> columns)
      : layout_(layout),
        values_(info.values_per_row()),
        columns_(std::move(columns)),
        has_signs_apart_(info.quant.activations == numbers::fp8),
        flipped_(info.quant.weights->is_integer ? 1U << (layout_.value_bits - 1) : 0) {
    for (int row = 0; row < AtomLayout::rows; ++row) {
      for (int value = 0; value < layout_.values_per_row(); ++value) bits_.push_back(layout_.value_bit(row, value));
    }
  }

  /// Places past the row's end get `padding`.
  void write(std::byte* strip, int row, const std::byte* values, int padding) const {
    const int width = layout_.value_bits;
    const auto bits = std::span(bits_).subspan(row * layout_.values_per_row(), layout_.values_per_row());
    int64_t index = 0;
    for (int step = 0; step < layout_.steps(); ++step) {
      std::byte* atom = strip + layout_.atom_offset(0, step);
      for (const int bit : bits) {
        const unsigned code =
            index < values_ ? field(values, portable_index(index++) * width, width) : padding & ((1U << width) - 1);
        layout_.add_code(reinterpret_cast<kernels::u8*>(atom), bit, code, flipped_ != 0, has_signs_apart_);
      }
    }
  }

  void read(const std::byte* strip, int row, std::byte* values) const {
    const int count = layout_.values_per_row();
    for (int64_t index = 0; index < values_; ++index) {
      const std::byte* atom = strip + layout_.atom_offset(0, static_cast<int>(index / count));
      const int bit = bits_[row * count + index % count];
      unsigned code = 0;
      if (has_signs_apart_) {
        code = field(atom, AtomLayout::magnitude_bit(bit), 3);
        if (field(atom, AtomLayout::sign_bit(bit), 1) != 0) code = 16 - code;
      } else {
        code = field(atom, bit, layout_.value_bits) ^ flipped_;
      }
      add_field(values, portable_index(index) * layout_.value_bits, code);
    }
  }

 private:
  int64_t portable_index(int64_t index) const { return columns_.empty() ? index : columns_[index]; }

  AtomLayout layout_;
  int64_t values_;
  std::vector<int32_t> columns_;
  bool has_signs_apart_;
  unsigned flipped_;       ///< Flipping the top bit of two's complement adds half the range.
  std::vector<int> bits_;  ///< [row, value] of an atom.
};

/// A code that may pad a row without overflow: the zero point of its last group, or zero.
int padding_code(const PackedWeight& weight, int64_t row) {
  if (!weight.info.quant.has_two_levels() || !weight.info.quant.zero_points) return 0;
  return load<int8_t>(weight.zero_points.bytes.data(), (row + 1) * weight.info.scale_columns() - 1);
}

/// As SubnormalCodes needs, in templates/linear/atoms/codes.cuh.
bool normalises(const WeightInfo& matrix) {
  const Quant& quant = matrix.quant;
  return matrix.dtype == DType::bf16 && quant.weights == numbers::int4 && quant.group > 0 && !quant.quantises_x();
}

TensorStep step_of(const AtomLayout& layout, int64_t k, bool is_normalised) {
  return {.steps = layout.steps(),
          .columns = layout.columns(),
          .atom_bytes = layout.atom_bytes(),
          .x_tiles = layout.x_tiles(),
          .k_blocks = layout.x_tiles(),
          .operand_bytes = layout.operand_bits / 8,
          .x_columns = k,
          .products = layout.fragments(),
          .atom_registers = layout.atom_bytes() / (4 * kernels::warp_size),
          .expanded_registers = layout.is_coded() ? 4 * layout.fragments() / layout.x_tiles() : 0,
          .expansion_instructions = layout.is_coded() ? (is_normalised ? 10.0 : 16.0) * layout.fragments() : 0};
}

}  // namespace

AtomLayout Atoms::atoms_of(const WeightInfo& matrix) {
  const Quant& quant = matrix.quant;
  AtomLayout layout{!matrix.pattern.is_dense(), static_cast<int>(matrix.k), matrix.value_bits(),
                    quant.quantises_x() ? 8 : 16};
  layout.has_scales = quant.scales == ScaleShape::group;
  layout.has_zero_points = quant.zero_points && !quant.has_two_levels();
  if (layout.has_scales) layout.group_columns = quant.group;
  return layout;
}

Atoms::Atoms(const LinearSpec& spec, const WeightInfo& matrix, int64_t table_bytes)
    : StripLayout(spec, {.rows = round_up(matrix.n, strip_rows),
                         .bytes = atoms_of(matrix).atom_offset(ceil_div(matrix.n, strip_rows), 0) + table_bytes,
                         .holds_groups = true,
                         .normalised = normalises(matrix) ? std::optional(atoms_of(matrix)) : std::nullopt}),
      matrix_(matrix),
      atoms_(atoms_of(matrix)) {
  std::string fields = fmt::format(".sparse = {}, .k = {}", atoms_.sparse, atoms_.k);
  if (!matrix.quant.is_none()) {
    fields += fmt::format(
        ", .value_bits = {}, .operand_bits = {},\n      .group_columns = {}, .has_scales = {}, .has_zero_points = {}",
        atoms_.value_bits, atoms_.operand_bits, atoms_.group_columns, atoms_.has_scales, atoms_.has_zero_points);
  }
  Decoder decoder{{atoms_.is_coded() ? "linear/atoms/coded_weights.cuh" : "linear/atoms/atom_weights.cuh"},
                  fmt::format("{}<{},\n      AtomLayout{{{}}}>", atoms_.is_coded() ? "CodedWeights" : "AtomWeights",
                              scaling_type(), fields),
                  step_of(atoms_, spec.weight.k, scales().is_normalised)};
  // Other kernels need not compile these instructions.
  if (atoms_.operand_bits == 8 && !atoms_.is_coded())
    decoder.headers.emplace(decoder.headers.begin(), "ptx/wgmma_8bit.cuh");
  give(Access::scalar, decoder);
  give(Access::tensor, decoder);
  if (matrix != spec.weight) return;
  decoder.headers.emplace_back("linear/gradient/transposed_atoms.cuh");
  const bool scales_in_fp32 = (scales().has_row_scales && !scales().is_normalised) || scales().group_scale_bytes > 0;
  const int pair_instructions = matrix.quant.is_none() ? 0 : scales_in_fp32 ? 11 : 6;
  decoder.slice_instructions = atoms_.sparse ? 45 + 4 * pair_instructions : 20 + 8 * pair_instructions;
  give(Access::transposed, decoder);
}

Atoms::Grid Atoms::grid() const {
  Grid grid{matrix_,
            ceil_div(matrix_.n, strip_rows),
            atoms_.steps(),
            atoms_.columns() / matrix_.pattern.group,
            atoms_.atom_bytes(),
            2};
  const int words = atoms_.is_coded() ? 0 : atoms_.values_per_row() * atoms_.value_bits / 32;
  for (int row = 0; row < strip_rows; ++row) {
    for (int i = 0; i < words; ++i)
      grid.values[row].push_back({32, atoms_.value_bit(row, i * 32 / atoms_.value_bits) / 8});
    for (int i = 0; i < 4 * atoms_.metadata_words(); ++i)
      grid.metadata[row].push_back({16, atoms_.metadata_offset(row, i)});
  }
  return grid;
}

void Atoms::write_values(const PackedWeight& weight, std::span<std::byte> bytes) const {
  if (!atoms_.is_coded()) return write_strips(weight, bytes);
  const CodeMover codes(atoms_, matrix_, sorted_columns(weight));
  write_strips(weight, bytes, [&](std::byte* strip, int row, int64_t source, const std::byte* values) {
    codes.write(strip, row, values, padding_code(weight, source));
  });
}

std::vector<LayoutJob> Atoms::value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const {
  const int64_t pairs = round_up(matrix_.n, strip_rows) / 2 * atoms_.steps();
  const auto* sorted = reinterpret_cast<const int*>(to + scales().columns_offset());
  return {kernels::WriteAtoms{pairs, rows, atoms_, matrix_.quant.group_ids ? sorted : nullptr, to}};
}

void Atoms::read_values(std::span<const std::byte> bytes, PackedWeight& weight) const {
  if (!atoms_.is_coded()) return read_strips(bytes, weight);
  const CodeMover codes(atoms_, matrix_, sorted_columns(weight));
  read_strips(bytes, weight,
              [&](const std::byte* strip, int row, std::byte* values) { codes.read(strip, row, values); });
}

void Atoms::add_slots(int row, int64_t first, std::vector<ScaleSlot>& slots) const {
  const Quant& quant = matrix_.quant;
  for (int slot = 0; slot < atoms_.steps() * atoms_.groups(); ++slot) {
    const int64_t group = int64_t{slot} * atoms_.columns() / atoms_.groups() / scales().group_columns;
    if (group >= scales().groups()) return;
    const int64_t atom = atoms_.atom_offset(row / strip_rows, slot / atoms_.groups());
    const int64_t scale = atom + atoms_.scale_offset(row % strip_rows, slot % atoms_.groups());
    if (quant.has_two_levels()) {
      const NumberFormat* format =
          quant.group_scale_format->is_integer ? quant.group_scale_format : format_of(DType::fp16);
      if (atoms_.has_scales) slots.push_back({&PackedWeight::group_scales, first + group, scale, format});
      if (quant.zero_points) slots.push_back({&PackedWeight::zero_points, first + group, scale + 1, numbers::int8, 8});
      continue;
    }
    if (atoms_.has_scales) slots.push_back({&PackedWeight::scales, first + group, scale, quant.scale_format});
    if (atoms_.has_zero_points) {
      const int64_t zero_point = atom + atoms_.zero_point_offset(row % strip_rows, slot % atoms_.groups());
      slots.push_back({&PackedWeight::zero_points, first + group, zero_point, format_of(matrix_.dtype)});
    }
  }
}

}  // namespace nmgen
