// What the decoders that take layouts/records.cuh to the tensor cores have in common. Lane 4g + t reads the records of
// rows 2g and 2g + 1 where they lie in shared memory.
#pragma once

#include "layouts/records.cuh"
#include "linear/tile_products.cuh"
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

}  // namespace kernels
