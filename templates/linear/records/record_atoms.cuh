// What the decoders that take layouts/records.cuh to the tensor cores have in common. Lane 4g + t reads the records of
// rows 2g and 2g + 1 where they lie in shared memory.
#pragma once

#include "layouts/records.cuh"
#include "linear/tile_products.cuh"
#include "numbers/floats.cuh"
#include "ptx/pairs.cuh"
#include "ptx/wgmma_registers.cuh"

namespace kernels {

/// `Decoder` derives from this, and has `decode(atom, k_block)`. A span meets `SpanColumns` of x, as it is staged.
template <class Decoder, class Value, RecordLayout Layout, bool Sparse, int SpanColumns = RecordLayout::span_columns>
struct RecordAtoms : TileProducts<Unscaled<Value>, typename Conditional<is_same<Value, fp32>, bf16, Value>::Type,
                                  Sparse, Layout.atom_spans() * SpanColumns> {
  static constexpr int atom_bytes = Layout.atom_records() * Layout.chunk_bytes();
  static constexpr int steps = Layout.atoms();
  static constexpr bool spreads_x =
      is_same<Value, fp32> || Layout.columns() != Layout.spans() * RecordLayout::span_columns;
  static constexpr int x_columns = spreads_x ? steps * RecordAtoms::columns : Layout.k;
  static constexpr bool fetches_ahead = false;

  static constexpr RecordLayout layout() { return Layout; }
  static constexpr i64 atom_offset(i64 strip, int step) { return (strip * steps + step) * atom_bytes; }

  /// One row's record.
  struct Record {
    const u8* chunk;
    int place;

    u32 operator()(int word) const { return *reinterpret_cast<const u32*>(chunk + layout().offset_at(place, word)); }

    /// Those that follow it in its run follow it in memory.
    const u8* value(int index) const {
      constexpr int per_word = 4 / sizeof(Value);
      return chunk + layout().offset_at(place, index / per_word) + index % per_word * sizeof(Value);
    }
  };

  struct Atom {
    const u8* bytes;
    int lane;

    /// Of the lane's first or second row, with one of the atom's spans in it.
    Record record(int row, int span) const {
      return {bytes + span / layout().spans() * layout().chunk_bytes(), 8 * row + lane / 4};
    }
  };
  using Fetched = Atom;

  static Atom read(const void* shared, int lane) { return {static_cast<const u8*>(shared), lane}; }
  static Fetched fetch(const void* shared, int lane) { return read(shared, lane); }

  template <class Fragments>
  static void expand(const Fetched& atom, int k_block, Fragments& expanded) {
    expanded = Decoder::decode(atom, k_block);
  }
};

/// 32 columns of one row's record, from which a lane picks the pairs of columns that the tensor cores want of it.
///
/// Positions become one bit for each column. The bits below a column then count the values before its own:
///
///   column   0 1 2 3 4 5 6 7
///   kept     . 1 . . 1 1 . 1       columns 4 and 5 have values 1 and 2
template <class Value, RecordLayout Layout>
class Span {
  static constexpr int width = RecordLayout::span_columns;
  static constexpr int grain = Layout.grain_columns;
  static constexpr bool is_dense = Layout.keep == Layout.group;
  using Bits = typename Conditional<sizeof(Value) == 2, u16, u32>::Type;

 public:
  /// Each value's bits, which are zero where it was pruned.
  struct Pair {
    u32 first;
    u32 second;
  };

  /// For the lane whose pairs start at `own_column`, 8 further on, and so on.
  template <class Record>
  Span(const Record& record, int span, int own_column)
      : kept_(kept_columns(record, span)),
        own_column_(own_column),
        values_(reinterpret_cast<const Bits*>(record.value(span * layout().span_values()))) {
    if constexpr (Layout.span_values() == 0) {
#pragma unroll
      for (int earlier = 0; earlier < span; ++earlier) values_ += ptx::count_bits(kept_columns(record, earlier));
    }
  }

  Pair pair(int index) const {
    const u32 own = kept_ >> own_column_ >> 8 * index;
    const Bits* second = values_ + (is_dense ? own_column_ + 8 * index + 1
                                             : ptx::count_bits(kept_ & (2U << own_column_ << 8 * index) - 1));
    if constexpr (is_dense || grain % 2 == 0) {
      using Both = Vector<Bits, 2>;
      const Both both = is_dense || own & 1 ? *reinterpret_cast<const Both*>(second - 1) : Both{};
      return {both.at[0], both.at[1]};
    } else {
      return {own & 1 ? second[-1] : 0U, own & 2 ? second[0] : 0U};
    }
  }

 private:
  static constexpr RecordLayout layout() { return Layout; }

  /// A grain's bits, if it starts at this column of the span, which may lie outside it.
  static u32 grain_bits(int column) {
    constexpr u64 ones = (u64{1} << grain) - 1;
    if constexpr (Layout.span_values() > 0) return static_cast<u32>(ones) << column;
    return ptx::shift_down(ones << width, width - column);
  }

  template <class Record>
  static u32 kept_columns(const Record& record, int span) {
    const int first = span * width;
    const int count = smaller(width, Layout.columns() - first);
    if (is_dense) return ~0U;
    if (count <= 0) return 0;
    if (Layout.masked && grain == 1) return layout().metadata_field(record, first, count);

    // Positions describe units: a grain with each bit, or a group with each few indices.
    constexpr int unit = Layout.masked ? grain : Layout.group * grain;
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < width / unit + 2; ++i) {
      const int index = first / unit + i;
      const int column = index * unit - first;
      if (column >= count) break;
      if constexpr (Layout.masked) {
        if (layout().metadata_field(record, index, 1)) kept |= grain_bits(column);
      } else {
        constexpr int bits = Layout.index_bits();
#pragma unroll
        for (int j = 0; j < Layout.keep; ++j) {
          kept |= grain_bits(column + grain * layout().metadata_field(record, (index * Layout.keep + j) * bits, bits));
        }
      }
    }
    return kept;
  }

  u32 kept_;
  int own_column_;
  const Bits* values_;
};

}  // namespace kernels
