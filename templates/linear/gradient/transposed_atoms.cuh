// Wᵀ from layouts/atoms.cuh, in shared memory.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/gradient/transposed.cuh"
#include "ptx/pairs.cuh"

namespace kernels {

/// A place in an atom is that of the lane's first row plus a constant.
template <class Config>
class TransposedAtoms {
  using Weights = typename Config::Weights;
  using Scaling = typename Weights::Scaling;
  using Operand = typename Scaling::Operand;
  using T = typename Config::Value;

  static constexpr AtomLayout layout() { return Weights::layout(); }

  /// The forward product leaves these scales to its accumulators. Here they vary within a sum.
  static constexpr bool is_scaled = Scaling::has_row_scales || Scaling::has_group_scales;

  /// The two halves of a warp read matrices that start in the same bank, so one takes each pair of rows backwards.
  static constexpr bool swaps_rows = layout().sparse && is_same<typename Scaling::Code, T>;

 public:
  TransposedAtoms(const GradientArguments& call, int column, int lane)
      : call_(call),
        row_(lane % 4 * 2 * Config::row_step),
        column_(static_cast<u32>(column) % Weights::columns),
        block_(smaller(column, Config::k - 1) / Scaling::layout().group_columns),
        is_swapped_(swaps_rows && lane >= 16) {}

  TransposedSlice slice(const u8* atom, int first_row) const {
    TransposedSlice slice;
    const u32 positions = layout().sparse ? read_positions(atom) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int value = 0; value < (layout().sparse ? 2 : 4); value += 2) {
        const u32 rows[] = {read_pair(atom, first_row, half, 0, value), read_pair(atom, first_row, half, 1, value)};
        const u32 first = ptx::permute_bytes(rows[0], rows[1], is_swapped_ ? 0x1054 : 0x5410);
        const u32 second = ptx::permute_bytes(rows[0], rows[1], is_swapped_ ? 0x3276 : 0x7632);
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
  /// The word that holds a byte of the atom, for a row that lies `offset` from the lane's first.
  static u32 word_at(const u8* atom, int offset, u32 own_byte, int further_bytes) {
    return *reinterpret_cast<const u32*>(atom + (own_byte & ~3) + offset / 16 * Weights::atom_bytes +
                                         (further_bytes & ~3));
  }

  /// Two adjacent values of a row, as the dense weight has them.
  u32 read_pair(const u8* atom, int first_row, int half, int second, int value) const {
    constexpr int between_rows = layout().value_bit(Config::row_step, 0) / 8;
    const int offset = row_offset<Config>(half, second);
    const u32 own_bit = layout().value_bit(row_, layout().sparse ? column_ / 2 : column_);
    const int further_bits = layout().value_bit(offset % 16, value);
    const int swap = !is_swapped_ ? 0 : second == 0 ? between_rows : -between_rows;
    const u32 bit = own_bit % 32 + further_bits % 32;

    u32 word = word_at(atom + swap, offset, own_bit / 8, further_bits / 8);
    if constexpr (layout().is_coded()) {
      const int group = column_ / layout().group_columns;
      const auto of_rows = [&](int first) { return word_at(atom, offset, first + 2 * row_, offset % 16 * 2); };
      const typename Weights::Group codes(layout().has_scales ? of_rows(layout().scale_offset(0, group)) : 0,
                                          layout().has_zero_points ? of_rows(layout().zero_point_offset(0, group)) : 0);
      const int parts = layout().operand_bits / layout().value_bits;
      word = codes.dequantise(word, parts == 2 ? offset % 2 : bit / layout().value_bits, offset % 2);
    }
    if constexpr (!is_scaled) return word;

    const int row = first_row + row_ + offset;
    const float scale = row < call_.end_row
                            ? Scaling::row_scale(call_.weights, row) * Scaling::group_scale(call_.weights, row, block_)
                            : 0;
    word >>= bit & 16;
    const auto weight = [&](int index) { return Scaling::weight_of(Number<Operand>::in_word(word, index), scale); };
    return ptx::round_to_pair<T>(weight(0), weight(1));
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

  const GradientArguments& call_;
  int row_;
  int column_;  ///< In the atom.
  int block_;
  bool is_swapped_;
};

}  // namespace kernels
