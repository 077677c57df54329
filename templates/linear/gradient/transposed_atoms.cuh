// Wᵀ from layouts/atoms.cuh, in shared memory.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/atoms/codes.cuh"
#include "linear/gradient/row_scales.cuh"
#include "ptx/pairs.cuh"

namespace kernels {

/// A place in an atom is that of the lane's first row plus a constant.
template <class Config>
class TransposedAtoms {
  using Weights = typename Config::Weights;
  using Scaling = typename Weights::Scaling;
  using Code = typename Scaling::Code;
  using Operand = typename Scaling::Operand;
  using T = typename Config::Value;

  static constexpr AtomLayout layout() { return Weights::layout(); }

  /// The two halves of a warp read matrices that start in the same bank, so one takes each pair of rows backwards.
  static constexpr bool swaps_rows = layout().sparse && is_same<Code, T>;

 public:
  TransposedAtoms(const GradientArguments& call, int column, int lane)
      : row_scales_(call, column, lane),
        row_(lane % 4 * 2 * Config::row_step),
        column_(static_cast<u32>(column) % Weights::columns),
        is_swapped_(swaps_rows && lane >= 16) {}

  TransposedSlice slice(const u8* atom, int step_row, int index) {
    if (index == 0) row_scales_.begin_step(step_row);
    TransposedSlice slice;
    const u32 positions = layout().sparse ? read_positions(atom) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Scales scales = read_scales(atom, index, half);
#pragma unroll
      for (int value = 0; value < (layout().sparse ? 2 : 4); value += 2) {
        const auto [first, second] = read_values(atom, half, value, scales);
        if constexpr (layout().sparse) {
          scatter(first, second, positions, half, slice);
        } else {
          slice.word(value, half) = first;
          slice.word(value + 1, half) = second;
        }
      }
    }
    return slice;
  }

 private:
  /// Of a pair of rows. In a word, each row has a half.
  struct Scales {
    u32 groups;
    u32 zero_points;
    Vector<float, 2> rows;
  };

  /// Two adjacent values of a pair of rows, as the dense weight has them.
  struct Values {
    u32 first;
    u32 second;
  };

  static constexpr bool applies_row_scales = RowScales<Config>::exist && !Scaling::layout().is_normalised;

  /// The word that holds a byte of the atom, for a row that lies `offset` from the lane's first.
  static u32 word_at(const u8* atom, int offset, u32 own_byte, int further_bytes) {
    return *reinterpret_cast<const u32*>(atom + (own_byte & ~3) + offset / 16 * Weights::atom_bytes +
                                         (further_bytes & ~3));
  }

  Scales read_scales(const u8* atom, int slice, int half) const {
    const auto of_rows = [&](int first_byte) {
      const auto word = [&](int offset) { return word_at(atom, offset, first_byte + 2 * row_, offset % 16 * 2); };
      if constexpr (Config::row_step == 1) return word(row_offset<Config>(half, 0));
      return ptx::permute_bytes(word(row_offset<Config>(half, 0)), word(row_offset<Config>(half, 1)),
                                Config::row_parity == 0 ? 0x5410 : 0x7632);
    };
    const int group = column_ / layout().group_columns;
    Scales scales = {};
    if constexpr (layout().has_scales) scales.groups = of_rows(layout().scale_offset(0, group));
    if constexpr (layout().has_zero_points) scales.zero_points = of_rows(layout().zero_point_offset(0, group));
    if constexpr (applies_row_scales) scales.rows = row_scales_.of(slice, half);
    if constexpr (Scaling::layout().is_normalised) {  // Undone in this order, which cannot overflow.
      constexpr u32 two_to_minus_127 = 0x00400040;
      scales.groups = ptx::multiply_pairs<bf16>(ptx::multiply_pairs<bf16>(scales.groups, two_to_minus_127),
                                                row_scales_.in_bf16(slice, half));
    }
    return scales;
  }

  /// Codes are transposed before they are widened, so that each instruction serves both rows.
  Values read_values(const u8* atom, int half, int value, const Scales& scales) const {
    const u32 rows[] = {read_row(atom, half, 0, value, scales), read_row(atom, half, 1, value, scales)};
    if constexpr (is_same<Code, T>) {
      return {ptx::permute_bytes(rows[0], rows[1], is_swapped_ ? 0x1054 : 0x5410),
              ptx::permute_bytes(rows[0], rows[1], is_swapped_ ? 0x3276 : 0x7632)};
    } else {
      constexpr u32 apart = sizeof(Operand);  // In bytes, from one value to the next.
      const u32 first_byte = (own_bit() % 32 + layout().value_bit(0, value) % 32) / 8;
      const u32 codes = ptx::permute_bytes(rows[0], rows[1], 0x4400 + 0x1010 * apart + 0x1111 * first_byte);
      return {widen(codes, 0, scales), widen(codes, 1, scales)};
    }
  }

  u32 own_bit() const { return layout().value_bit(row_, layout().sparse ? column_ / 2 : column_); }

  /// The word that holds a row's value and the next. Codes start at whole bytes, and are past any inner level.
  u32 read_row(const u8* atom, int half, int second, int value, const Scales& scales) const {
    constexpr int between_rows = layout().value_bit(Config::row_step, 0) / 8;
    const int offset = row_offset<Config>(half, second);
    const int further_bits = layout().value_bit(offset % 16, value);
    const int swap = !is_swapped_ ? 0 : second == 0 ? between_rows : -between_rows;
    const u32 word = word_at(atom + swap, offset, own_bit() / 8, further_bits / 8);
    if constexpr (Scaling::has_two_levels) {
      return typename Weights::Levels(scales.groups, 0).dequantise(word, offset % 2, second);
    } else {
      return layout().is_coded() ? word >> offset % 2 * layout().value_bits : word;
    }
  }

  /// `codes` are the first row's two, and then the second's, a byte for each.
  static u32 widen(u32 codes, int value, const Scales& scales) {
    constexpr bool is_operand = sizeof(Operand) == 1;
    using Narrow = typename Conditional<is_operand, Operand, Code>::Type;
    using Wide = typename Conditional<applies_row_scales && !layout().has_zero_points, fp16, T>::Type;  // The quicker.
    if constexpr (is_same<Operand, int8>) codes ^= 0x80808080;  // Stored codes have half their range added.
    const int part = is_operand ? value : value * 8 / layout().value_bits;
    u32 pair = WidenedCodes<Narrow, Wide, false, false>(0, 0).dequantise(codes, part, 0);
    if constexpr (layout().has_zero_points) pair = ptx::subtract_pairs<T>(pair, scales.zero_points);
    if constexpr (applies_row_scales) {
      return ptx::round_to_pair<T>(value_in_word<Wide>(pair, 0) * scales.rows.at[0],
                                   value_in_word<Wide>(pair, 1) * scales.rows.at[1]);
    } else {
      return ptx::multiply_pairs<T>(pair, scales.groups);
    }
  }

  /// A byte for each of the lane's rows, whose high four bits are its group's metadata.
  u32 read_positions(const u8* atom) const {
    const u32 own_byte = layout().metadata_offset(row_, column_ / 16) + column_ / 8 % 2;
    const auto of_rows = [&](int half) {
      u32 words[2];
      u32 selector = 0x40;
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const int offset = row_offset<Config>(half, second);
        const int further = layout().metadata_offset(offset % 16, 0) - layout().metadata_offset(0, 0);
        words[second] = word_at(atom, offset, own_byte, further);
        selector += (own_byte % 4 + further % 4) << 4 * second;
      }
      return ptx::permute_bytes(words[0], words[1], selector);
    };
    return ptx::permute_bytes(of_rows(0), of_rows(1), 0x5410) << (~column_ & 4);
  }

  /// Puts the first and second values of two rows in their columns. A first is never in column 3, nor a second in 0.
  static void scatter(u32 first, u32 second, u32 positions, int half, TransposedSlice& slice) {
    const auto where = [&](int bit) {
      return ptx::permute_bytes(positions << (3 - bit), 0, half == 0 ? 0x9988 : 0xbbaa);
    };
    const u32 first_is_1 = where(0), first_is_2 = where(1), second_is_not_2 = where(2), second_is_not_1 = where(3);
    slice.word(0, half) = first & ~first_is_1 & ~first_is_2;
    slice.word(1, half) = (first & first_is_1) | (second & ~second_is_not_1);
    slice.word(2, half) = (first & first_is_2) | (second & ~second_is_not_2);
    slice.word(3, half) = second & second_is_not_1 & second_is_not_2;
  }

  RowScales<Config> row_scales_;
  int row_;
  int column_;  ///< In the atom.
  bool is_swapped_;
};

}  // namespace kernels
