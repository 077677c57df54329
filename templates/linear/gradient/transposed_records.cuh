// Wᵀ from layouts/records.cuh, in shared memory. The records are 16-bit, and their columns are a power of two.
#pragma once

#include "linear/gradient/transposed.cuh"
#include "ptx/pairs.cuh"

namespace kernels {

template <class Config>
class TransposedRecords {
  using Weights = typename Config::Weights;
  using Record = typename Weights::Record;
  static constexpr RecordLayout layout() { return Weights::layout(); }

  /// The groups that hold a lane's four columns make a window.
  static constexpr int grain = layout().grain_columns;
  static constexpr int groups = ceil_div(4, layout().group* grain);
  static constexpr int grains = groups * layout().group;
  using Mask = typename Conditional<(grains > 32), u64, u32>::Type;

 public:
  TransposedRecords(const GradientArguments& /*call*/, int column, int lane)
      : column_(static_cast<u32>(column) % Weights::columns), place_(lane % 4 * Config::row_step) {}

  TransposedSlice slice(const u8* atom, int /*step_row*/, int /*index*/) const {
    TransposedSlice slice;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Words4 rows[] = {read(atom, row_offset<Config>(half, 0)), read(atom, row_offset<Config>(half, 1))};
#pragma unroll
      for (int i = 0; i < 4; ++i) slice.word(i, half) = ptx::permute_bytes(rows[0].at[i], rows[1].at[i], 0x5410);
    }
    return slice;
  }

 private:
  u32 first_group() const { return column_ % layout().columns() / (grains * grain) * groups; }

  /// The lane's four weights of the row that lies `offset` from its first. The kept ones are consecutive values.
  Words4 read(const u8* atom, int offset) const {
    const u8* chunk = atom + offset / 16 * Weights::atom_bytes + column_ / layout().columns() * layout().chunk_bytes();
    const Record record{chunk, offset % 2 * 8 + offset % 16 / 2 + place_};
    const Mask kept = kept_grains(record);
    const u32 first_grain = column_ / grain % grains;
    const u32 own = static_cast<u32>(kept >> first_grain);
    const u16* value = reinterpret_cast<const u16*>(record.value(first_group() * layout().keep * grain)) +
                       ptx::count_bits(kept & ((Mask{1} << first_grain) - 1)) * grain + column_ % grain;
    Words4 weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) weights.at[i] = own >> i / grain & 1 ? *value++ : 0;
    return weights;
  }

  /// A bit for each grain of the window.
  Mask kept_grains(const Record& record) const {
    const int first_bit = first_group() * layout().position_bits;
    const auto field = [&](int bit, int bits) { return layout().metadata_field(record, first_bit + bit, bits); };
    constexpr int window_bits = groups * layout().position_bits;
    u64 positions = field(0, smaller(window_bits, 32));
    if constexpr (window_bits > 32) positions |= u64{field(32, window_bits - 32)} << 32;
    if constexpr (layout().masked) return static_cast<Mask>(positions);
    Mask kept = 0;
#pragma unroll
    for (int i = 0; i < groups * layout().keep; ++i) {
      const u32 index = static_cast<u32>(positions >> i * layout().index_bits()) & (layout().group - 1);
      kept |= Mask{1} << (i / layout().keep * layout().group + index);
    }
    return kept;
  }

  u32 column_;  ///< In the atom.
  int place_;
};

}  // namespace kernels
