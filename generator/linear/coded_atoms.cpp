#include "generator/linear/coded_atoms.hpp"

#include "generator/linear/weight_layout.hpp"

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

}  // namespace

CodedAtoms::CodedAtoms(const WeightInfo& info, std::span<const int32_t> columns)
    : layout_(atom_layout(info)),
      values_(info.values_per_row()),
      columns_(columns),
      has_signs_apart_(info.quant.activations == numbers::fp8),
      flipped_(info.quant.weights == numbers::fp8 ? 0 : 1U << (layout_.value_bits - 1)) {
  for (int row = 0; row < AtomLayout::rows; ++row) {
    for (int value = 0; value < layout_.values_per_row(); ++value) bits_.push_back(layout_.value_bit(row, value));
  }
}

void CodedAtoms::write(std::byte* strip, int row, const std::byte* values, int padding) const {
  const int width = layout_.value_bits;
  const auto bits = std::span(bits_).subspan(row * layout_.values_per_row(), layout_.values_per_row());
  int64_t index = 0;
  for (int step = 0; step < layout_.steps(); ++step) {
    std::byte* atom = strip + layout_.atom_offset(0, step);
    for (const int bit : bits) {
      const unsigned code =
          index < values_ ? field(values, portable_index(index++) * width, width) : padding & ((1U << width) - 1);
      if (has_signs_apart_) {
        add_field(atom, AtomLayout::magnitude_bit(bit), code < 8 ? code : 16 - code);
        add_field(atom, AtomLayout::sign_bit(bit), code / 8);
      } else {
        add_field(atom, bit, code ^ flipped_);
      }
    }
  }
}

void CodedAtoms::read(const std::byte* strip, int row, std::byte* values) const {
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

}  // namespace nmgen
