// The three ways in which records are expanded to fragments for the tensor cores.
#pragma once

#include "linear/records/record_atoms.cuh"
#include "numbers/floats.cuh"

namespace kernels {

/// Expands 16-bit records of any pattern to dense fragments. A tile of x is two spans.
template <class Value, RecordLayout Layout>
struct DenseRecords : RecordAtoms<DenseRecords<Value, Layout>, Value, Layout, false> {
  using Base = RecordAtoms<DenseRecords, Value, Layout, false>;

  static typename Base::Fragments decode(const typename Base::Atom& atom, int tile) {
    typename Base::Fragments fragments = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const int index = 2 * tile + i / 2;
      const Span<Value, Layout> span(atom.record(row, index), index % Base::layout().spans(), atom.lane % 4 * 2);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto pair = span.pair(j);
        fragments.values[i / 2 * 2 + j / 2].at[j % 2 * 2 + row] = ptx::permute_bytes(pair.first, pair.second, 0x5410);
      }
    }
    return fragments;
  }
};

/// Expands 16-bit records that keep one or two of 4, 8, 16, 32 or 64 columns to fragments at 2:4.
///
/// Every window of four columns has two slots, which name columns 0 and 3 and hold zeros until a value takes them. A
/// group's first value takes the low slot, unless it is in column 3, and its second the high slot, unless it is in
/// column 0. So two values never want one slot, and each is placed without looking at the other.
template <class Value, RecordLayout Layout>
struct SparseRecords : RecordAtoms<SparseRecords<Value, Layout>, Value, Layout, true> {
  using Base = RecordAtoms<SparseRecords, Value, Layout, true>;
  using typename Base::Record;

  static typename Base::Fragments decode(const typename Base::Atom& atom, int tile) {
    const int own = atom.lane % 4;
    typename Base::Fragments fragments = {};
    Columns columns[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Record record = atom.record(row, 2 * tile);
      const u64 indices = indices_of(record, tile);
      columns[row] = columns_of(indices, own);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        fragments.values[part / 2].at[part % 2 * 2 + row] = window(record, indices, tile, part, own);
      }
    }
    fragments.metadata[0] = fragments.metadata[1] = metadata_of(columns);
    return fragments;
  }

 private:
  static constexpr int keep = Layout.keep;
  static constexpr int group = Layout.group;
  static constexpr int bits = Layout.index_bits();
  static constexpr int tile_values = 64 / group * keep;
  static_assert(Layout.spans() > 1 && keep <= 2 && group % 4 == 0);

  /// Of the values in a tile, whose four parts are 16 columns each.
  static u64 indices_of(const Record& record, int tile) {
    constexpr int count = tile_values * bits;
    const u64 low = Base::layout().metadata_field(record, tile * count, smaller(count, 32));
    return count > 32 ? low | u64{Base::layout().metadata_field(record, tile * count + 32, count - 32)} << 32 : low;
  }

  /// The two slots of window `own` of a part.
  static u32 window(const Record& record, u64 indices, int tile, int part, int own) {
    // For each column of the window, what turns the selector of four zero bytes into one that takes the value.
    constexpr u64 first_changes = 0x5400'0054'0054'0054;
    constexpr u64 second_changes = 0x7600'7600'7600'0076;
    const int first = 16 * part / group * keep;
    const int further = 4 * own / group * keep;
    const u8* from = record.value(tile * tile_values + first) + further * sizeof(Value);
    const u32 values = keep == 2 ? *reinterpret_cast<const u32*>(from) : *reinterpret_cast<const u16*>(from);
    u32 selector = 0x4444;
#pragma unroll
    for (int i = 0; i < keep; ++i) {
      const u32 index_by_16 = static_cast<u32>(indices >> further * bits << 4 >> (first + i) * bits);
      const u32 column_by_16 = ptx::and_xor(index_by_16, (group - 1) * 16, (16 * part + 4 * own) % group * 16);
      selector ^= ptx::shift_down(i == 0 ? first_changes : second_changes, column_by_16);
    }
    return ptx::permute_bytes(values, 0, selector);
  }

  /// A bit for each column of a part that holds a group's first value, and likewise its second. Only 16 bits count.
  struct Columns {
    u32 of[2];
  };

  static Columns columns_of(u64 indices, int part) {
    const auto own_indices = static_cast<u32>(indices >> 16 * part / group * keep * bits);
    Columns columns = {};
#pragma unroll
    for (int i = 0; i < ceil_div(16, group) * keep; ++i) {
      const u32 in_group = ptx::and_xor(own_indices >> i * bits, group - 1, 16 * part % group);
      columns.of[i % keep] |= static_cast<u32>(u64{1} << i / keep * group << in_group);
    }
    return columns;
  }

  /// Only values in the middle columns of a window move a slot.
  static u32 metadata_of(const Columns (&rows)[2]) {
    const u32 firsts = ptx::permute_bytes(rows[0].of[0], rows[1].of[0], 0x5410);
    const u32 seconds = keep == 2 ? ptx::permute_bytes(rows[0].of[1], rows[1].of[1], 0x5410) : 0;
    return 0xcccccccc ^ (firsts >> 1 & 0x33333333) ^ (seconds << 2 & 0x88888888) ^ (seconds & 0x44444444);
  }
};

/// Multiplies fp32 records of any pattern as several products in bf16.
///
/// Each number is the sum of `Parts`, and each part is 2⁸ times smaller than the one before. Part i of a weight meets
/// part j of x unless i + j ≥ Parts. So three parts make six products, which leave out less than fp32 rounds away, and
/// two make three.
///
/// A k-block is one span, and each part of its x is half a tile. The smallest terms go first, since the tensor cores
/// truncate each to the precision of the sum so far. That is also the order of the parts of x.
template <int Parts, RecordLayout Layout>
struct SplitRecords : RecordAtoms<SplitRecords<Parts, Layout>, fp32, Layout, false, Layout.split_span_columns(Parts)> {
  using Base = RecordAtoms<SplitRecords, fp32, Layout, false, Layout.split_span_columns(Parts)>;

  static constexpr int k_blocks = Layout.atom_spans();
  static constexpr int x_halves = Parts;

  /// Each part's, for the span's first and second 16 columns.
  struct Fragments {
    Words4 values[Parts][2];
  };

  static Fragments decode(const typename Base::Atom& atom, int k_block) {
    Fragments fragments = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Span<fp32, Layout> span(atom.record(row, k_block), k_block, atom.lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = span.pair(i);
        const Words4 parts = split_pair<Parts>(ptx::as_float(pair.first), ptx::as_float(pair.second));
#pragma unroll
        for (int part = 0; part < Parts; ++part) fragments.values[part][i / 2].at[i % 2 * 2 + row] = parts.at[part];
      }
    }
    return fragments;
  }

  static void multiply(float* accum, const Fragments& weights, int half, const Words4& x) {
#pragma unroll
    for (int part = half; part >= 0; --part) {
      ptx::mma<bf16>(accum, weights.values[part][0], x.at[0], x.at[1]);
      ptx::mma<bf16>(accum, weights.values[part][1], x.at[2], x.at[3]);
    }
  }

  template <bool Fresh, int Count>
  static void start_products(float (&accum)[Count], const void* /*slab*/, const typename Base::Fetched& /*atom*/,
                             Fragments& weights, const void* step_x, int k_block) {
#pragma unroll
    for (int i = 0; i < 2 * Parts; ++i) ptx::pin(weights.values[i / 2][i % 2]);
    ptx::begin_products();
#pragma unroll
    for (int half = 0; half < Parts; ++half) {
      const int place = k_block * Parts + half;
      const u64 x = Base::template describe_tile<Count>(step_x, place / 2) + place % 2 * 2 * Base::x_step;
#pragma unroll
      for (int part = half; part >= 0; --part) {
        half == 0 ? ptx::wgmma<bf16, Fresh>(accum, weights.values[part][0], x)
                  : ptx::wgmma<bf16>(accum, weights.values[part][0], x);
        ptx::wgmma<bf16>(accum, weights.values[part][1], x + Base::x_step);
      }
    }
  }
};

}  // namespace kernels
