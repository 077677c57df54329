#include "layouts/atoms.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "support/bytes.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;
using kernels::AtomScales;
using kernels::BundleCoder;
using kernels::Coding;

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

/// The same for codes in planes.
class PlaneMover {
 public:
  PlaneMover(const AtomLayout& layout, const WeightInfo& info, std::vector<int32_t> columns)
      : layout_(layout),
        coder_(layout.planes()),
        values_(info.values_per_row()),
        format_(info.quant.weights),
        columns_(std::move(columns)) {}

  /// `group_scales` are the row's, if it has any.
  void write(std::byte* strip, int row, const std::byte* values, std::span<const std::byte> group_scales) const {
    std::vector<uint8_t> codes(int64_t{layout_.steps()} * layout_.values_per_row());
    BitReader reader(values);
    for (uint8_t& code : std::span(codes).first(values_)) code = reader.take(layout_.value_bits);
    if (!columns_.empty())
      std::ranges::transform(columns_, codes.begin(), [unsorted = codes](int32_t column) { return unsorted[column]; });
    for (size_t group = 0; layout_.clears_unscaled_codes() && group < group_scales.size(); ++group) {
      if (group_scales[group] == std::byte{0})
        std::fill_n(&codes[group * layout_.group_values()], layout_.group_values(), 0);
    }
    for (int step = 0; step < layout_.steps(); ++step) {
      layout_.add_row(reinterpret_cast<kernels::u8*>(strip + layout_.atom_offset(0, step)), row, coder_,
                      [own = &codes[int64_t{step} * layout_.values_per_row()]](int value) { return own[value]; });
    }
  }

  void read(const std::byte* strip, int row, std::byte* values) const {
    std::vector<int8_t> codes(int64_t{layout_.steps()} * layout_.values_per_row());
    for (int step = 0; step < layout_.steps(); ++step) {
      const std::byte* atom = strip + layout_.atom_offset(0, step);
      int8_t* own = &codes[int64_t{step} * layout_.values_per_row()];
      layout_.for_each_bundle(row, [&](int lane, int first_word, auto for_each_code) {
        BundleCoder::Words words = {};
        for (int i = 0; i < layout_.value_bits; ++i)
          words.at[i] = load<uint32_t>(atom + layout_.stored_word_offset(lane, first_word + i), 0);
        coder_.merge(words);
        for_each_code([&](int index, int value) { own[value] = static_cast<int8_t>(coder_.code(words, index)); });
      });
    }
    if (!columns_.empty()) {
      const std::vector<int8_t> sorted = codes;
      for (size_t i = 0; i < columns_.size(); ++i) codes[columns_[i]] = sorted[i];
    }
    store_codes(format_, std::span(codes).first(values_), values);
  }

 private:
  AtomLayout layout_;
  BundleCoder coder_;
  int64_t values_;
  const NumberFormat* format_;
  std::vector<int32_t> columns_;
};

/// A code that may pad a row without overflow: the zero point of its last group, or zero.
int padding_code(const PackedWeight& weight, int64_t row) {
  if (!weight.info.quant.has_two_levels() || !weight.info.quant.zero_points) return 0;
  return load<int8_t>(weight.zero_points.bytes.data(), (row + 1) * weight.info.scale_columns() - 1);
}

/// As decoders need that read codes as subnormal numbers.
bool normalises(const WeightInfo& matrix) {
  const Quant& quant = matrix.quant;
  if (quant.group == 0 || quant.quantises_x()) return false;
  return quant.weights == numbers::fp4 ||
         (matrix.dtype == DType::bf16 && quant.weights->is_integer && quant.weights->bits < 8);
}

Coding coding_of(const Quant& quant) {
  if (quant.is_none() || quant.weights->bits == 8 || quant.weights == numbers::int4) return Coding::none;
  if (quant.weights->is_integer) return Coding::integer;
  if (quant.weights == numbers::nf4) return Coding::nibbles;
  return quant.quantises_x() ? Coding::table : Coding::floating;
}

AtomScales atom_scales_of(const Quant& quant) {
  if (quant.weights == numbers::nf4) return AtomScales::floats;
  if (quant.weights != numbers::fp4) return AtomScales::halves;
  return quant.group_scale_format == numbers::fp8 ? AtomScales::e4m3 : AtomScales::e8m0;
}

/// A lane's for one atom, as templates/linear/atoms/plane_weights.cuh compiles.
double plane_instructions(const AtomLayout& layout, bool is_normalised) {
  const int words = 4 * layout.fragments();
  if (layout.operand_bits == 8) return 3.5 * words + 6 * layout.groups();
  if (layout.coding == Coding::nibbles) return 6.5 * words + 6 * layout.groups();

  const kernels::CodePlanes planes = layout.planes();
  std::set<std::pair<int, int>> rotations;
  for (int code = 0; code < planes.codes; ++code) {
    if (const auto place = planes.place(code); place.rotation != 0) rotations.emplace(place.word, place.rotation);
  }
  const double moves = static_cast<double>(rotations.size()) + planes.merged_words() * (2 * planes.planes() - 1);
  const bool takes_two_steps = is_normalised ? layout.has_zero_points : layout.has_scales;
  const double for_group = layout.scale_type == AtomScales::e8m0 && layout.is_fp16 ? 4.5 : 1.5;
  return words * (moves / 16 + (takes_two_steps ? 3 : 2)) + for_group * layout.groups();
}

std::string text_of(const AtomLayout& atoms, bool is_quantised) {
  std::string fields = fmt::format(".sparse = {}, .k = {}", atoms.sparse, atoms.k);
  if (is_quantised) {
    fields += fmt::format(
        ", .value_bits = {}, .operand_bits = {},\n      .group_columns = {}, .has_scales = {}, .has_zero_points = {}",
        atoms.value_bits, atoms.operand_bits, atoms.group_columns, atoms.has_scales, atoms.has_zero_points);
  }
  if (atoms.has_planes()) {
    constexpr std::array codings = {"none", "integer", "floating", "table", "nibbles"};
    constexpr std::array scale_types = {"halves", "floats", "e8m0", "e4m3"};
    fields += fmt::format(",\n      .coding = Coding::{}, .is_fp16 = {}, .scale_type = AtomScales::{}",
                          codings.at(static_cast<int>(atoms.coding)), atoms.is_fp16,
                          scale_types.at(static_cast<int>(atoms.scale_type)));
  }
  return fmt::format("AtomLayout{{{}}}", fields);
}

TensorStep step_of(const AtomLayout& layout, int64_t k, bool is_normalised) {
  const int plane_registers = layout.lane_words() + layout.metadata_words() + layout.scale_words();
  const double fragment_instructions = !layout.is_coded() ? 0 : is_normalised ? 10 : 16;
  return {.steps = layout.steps(),
          .columns = layout.columns(),
          .atom_bytes = layout.atom_bytes(),
          .x_tiles = layout.x_tiles(),
          .k_blocks = layout.x_tiles(),
          .operand_bytes = layout.operand_bits / 8,
          .x_columns = k,
          .products = layout.fragments(),
          .atom_registers = layout.has_planes() ? plane_registers : layout.atom_bytes() / (4 * kernels::warp_size),
          .expanded_registers = layout.is_coded() ? 4 * layout.fragments() / layout.x_tiles() : 0,
          .expansion_instructions = layout.has_planes() ? plane_instructions(layout, is_normalised)
                                                        : fragment_instructions * layout.fragments()};
}

}  // namespace

bool Atoms::suit_numbers(const WeightInfo& info) {
  const Quant& quant = info.quant;
  const bool has_own_scales = quant.has_two_levels() || atom_scales_of(quant) != AtomScales::halves;
  return info.dtype != DType::fp32 &&
         (quant.scales != ScaleShape::group || has_own_scales || quant.scale_format == format_of(info.dtype));
}

AtomLayout Atoms::atoms_of(const WeightInfo& matrix) {
  const Quant& quant = matrix.quant;
  AtomLayout layout{!matrix.pattern.is_dense(), static_cast<int>(matrix.k), matrix.value_bits(),
                    quant.quantises_x() ? 8 : 16};
  layout.has_scales = quant.scales == ScaleShape::group;
  layout.has_zero_points = quant.zero_points && !quant.has_two_levels();
  if (layout.has_scales) layout.group_columns = quant.group;
  layout.coding = coding_of(quant);
  layout.is_fp16 = matrix.dtype == DType::fp16;
  layout.scale_type = atom_scales_of(quant);
  return layout;
}

Atoms::Atoms(const LinearSpec& spec, const WeightInfo& matrix, int64_t table_bytes)
    : StripLayout(spec, {.rows = round_up(matrix.n, strip_rows),
                         .bytes = atoms_of(matrix).atom_offset(ceil_div(matrix.n, strip_rows), 0) + table_bytes,
                         .holds_groups = true,
                         .normalised = normalises(matrix) ? std::optional(atoms_of(matrix)) : std::nullopt}),
      matrix_(matrix),
      atoms_(atoms_of(matrix)) {
  const auto [type, header] = atoms_.has_planes() ? std::pair("PlaneWeights", "plane_weights")
                              : atoms_.is_coded() ? std::pair("CodedWeights", "coded_weights")
                                                  : std::pair("AtomWeights", "atom_weights");
  Decoder decoder{{fmt::format("linear/atoms/{}.cuh", header)},
                  fmt::format("{}<{},\n      {}>", type, scaling_type(), text_of(atoms_, !matrix.quant.is_none())),
                  step_of(atoms_, spec.weight.k, scales().is_normalised)};
  // Other kernels need not compile these instructions.
  if (atoms_.operand_bits == 8 && !atoms_.is_coded())
    decoder.headers.emplace(decoder.headers.begin(), "ptx/wgmma_8bit.cuh");
  give(Access::scalar, decoder);
  give(Access::tensor, decoder);
  if (matrix != spec.weight) return;
  if (atoms_.has_planes() || atoms_.value_bits == 4) {
    give(Access::scattered, {{decoder.headers.back(), "linear/gradient/scattered_atoms.cuh"},
                             fmt::format("ScatteredAtoms<{}>", decoder.type)});
  }
  if (atoms_.has_planes()) return;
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
  if (atoms_.has_planes()) {
    const PlaneMover planes(atoms_, matrix_, sorted_columns(weight));
    const size_t groups = weight.group_scales.bytes.size() / matrix_.n;
    return write_strips(weight, bytes, [&](std::byte* strip, int row, int64_t source, const std::byte* values) {
      planes.write(strip, row, values, weight.group_scales.bytes.subspan(source * groups, groups));
    });
  }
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
  const auto read_with = [&](const auto& mover) {
    read_strips(bytes, weight,
                [&](const std::byte* strip, int row, std::byte* values) { mover.read(strip, row, values); });
  };
  atoms_.has_planes() ? read_with(PlaneMover(atoms_, matrix_, sorted_columns(weight)))
                      : read_with(CodeMover(atoms_, matrix_, sorted_columns(weight)));
}

void Atoms::add_slots(int row, int64_t first, std::vector<ScaleSlot>& slots) const {
  const Quant& quant = matrix_.quant;
  for (int slot = 0; slot < atoms_.steps() * atoms_.groups(); ++slot) {
    const int64_t group = int64_t{slot} * atoms_.columns() / atoms_.groups() / scales().group_columns;
    if (group >= scales().groups()) return;
    const int64_t atom = atoms_.atom_offset(row / strip_rows, slot / atoms_.groups());
    const int64_t scale = atom + atoms_.scale_offset(row % strip_rows, slot % atoms_.groups());
    if (quant.has_two_levels()) {
      const NumberFormat* format = quant.group_scale_format->is_integer || atoms_.has_planes()
                                       ? quant.group_scale_format
                                       : format_of(DType::fp16);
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
