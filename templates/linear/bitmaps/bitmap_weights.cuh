// Decodes layouts/bitmaps.cuh. It makes the words of a dense atom, and `Dense` decodes any codes in those.
#pragma once

#include "linear/arguments.cuh"
#include "linear/bitmaps/lane_bitmap.cuh"
#include "linear/tile_products.cuh"
#include "ptx/memory.cuh"
#include "ptx/wgmma_registers.cuh"

namespace kernels {

template <class Dense, u32 Zero>
struct BitmapWeights : TileProducts<typename Dense::Scaling, typename Dense::Operand, false, Dense::columns> {
  using Scaling = typename Dense::Scaling;
  using Operand = typename Dense::Operand;
  using Fragments = typename BitmapWeights::TileProducts::Fragments;

  static constexpr AtomLayout dense() { return Dense::layout(); }
  static constexpr BitmapLayout bitmaps() { return {dense(), Zero}; }
  static constexpr int fragment_words = 4 * Dense::tile_fragments;
  static constexpr int masks = bitmaps().masks();
  static constexpr int value_bytes = bitmaps().value_bytes();
  using Bitmap = LaneBitmap<value_bytes>;

  static constexpr int atom_bytes = bitmaps().slot_bytes();
  static constexpr int steps = Dense::steps;
  static constexpr int x_columns = Dense::x_columns;
  static constexpr bool fetches_ahead = true;
  static constexpr bool products_read_fetched = false;
  static_assert(Dense::k_blocks == 1);

  /// An atom's entry of the table. The next entry is its end, or one piece more.
  static const int* table_entry(const u8* weights, int strip, int step) {
    return reinterpret_cast<const int*>(weights) + bitmaps().atom_index(strip, step);
  }

  static const u8* find_atom(const u8* weights, int strip, int step) {
    return weights + i64{*table_entry(weights, strip, step)} * BitmapLayout::piece_bytes;
  }

  /// The values' places follow from the masks, so they would otherwise be asked for only when those have come. The
  /// whole warp takes part.
  static void prefetch_atom(const u8* weights, int strip, int step, int lane) {
    constexpr int line_bytes = 128;
    const int* entry = table_entry(weights, strip, step);
    if (lane * line_bytes < (entry[1] - entry[0]) * BitmapLayout::piece_bytes)
      ptx::prefetch_line(find_atom(weights, strip, step) + lane * line_bytes);
  }

  /// It lies `offset` bytes into some memory. Lanes round addresses down, which takes less with 32 bits.
  struct Atom {
    Bitmap bitmaps[masks];
    u32 offset;
    int lane;
  };

  /// The whole warp takes part.
  static Atom read_at(const u8* memory, u32 offset, int lane) {
    Atom atom{.offset = offset, .lane = lane};
#pragma unroll
    for (int i = 0; i < masks; ++i)
      atom.bitmaps[i] = Bitmap(*reinterpret_cast<const u32*>(memory + offset + bitmaps().mask_offset(lane, i)));
    return atom;
  }

  /// The lane's share of the dense atom's values.
  static void dense_words(const u8* memory, const Atom& atom, u32* words) {
    u32 first = atom.offset + bitmaps().values_offset() - Bitmap::lead_bytes;
#pragma unroll
    for (int i = 0; i < masks; ++i) atom.bitmaps[i].expand(memory, first, Zero * 0x01010101, words + i * Bitmap::words);
  }

  static Fragments decode_at(const u8* memory, const Atom& atom) {
    u32 words[masks * Bitmap::words];
    dense_words(memory, atom, words);
    Fragments fragments = {};
#pragma unroll
    for (int i = 0; i < fragment_words; ++i) {
      if constexpr (dense().is_coded()) {
        const u8* scales =
            memory + atom.offset + scale_offset(atom.lane / 4 * 2, i * dense().groups() / fragment_words);
        const typename Dense::Group group(dense().has_scales ? *reinterpret_cast<const u32*>(scales) : 0, 0);
        fragments.values[i / 4].at[i % 4] = group.dequantise(words[i / 2], i % 2, i % 2);
      } else {
        fragments.values[i / 4].at[i % 4] = words[i];
      }
    }
    return fragments;
  }

  static Atom read(const void* shared, int lane) {
    const u8* memory = &ptx::shared_memory<u8>();
    return read_at(memory, ptx::shared_address(shared) - ptx::shared_address(memory), lane);
  }

  static Fragments decode(const Atom& atom, int /*k_block*/) { return decode_at(&ptx::shared_memory<u8>(), atom); }

  // For wgmma.

  using Fetched = Atom;

  /// The slab's step lies in its first strip's slot and on.
  static Fetched fetch(const void* slot, int lane) {
    const u8* memory = &ptx::shared_memory<u8>();
    const u32 strip = ptx::thread_index() / warp_size % BitmapLayout::slab_strips;
    const u32 slab = ptx::shared_address(slot) - ptx::shared_address(memory) - strip * atom_room(atom_bytes);
    return read_at(memory, slab + reinterpret_cast<const u32*>(memory + slab)[strip], lane);
  }

  static void expand(const Fetched& atom, int k_block, Fragments& expanded) { expanded = decode(atom, k_block); }

  // For any kernel.

  static float weight(const u8* weights, int row, int column) {
    using Code = typename Scaling::Code;
    constexpr BitmapLayout layout = bitmaps();
    const u8* atom = find_atom(weights, row / AtomLayout::rows, column / Dense::columns);
    const int own_row = row % AtomLayout::rows;
    const int own_column = column % Dense::columns;
    const int index = index_of(atom, layout.dense.lane_of(own_row, own_column), layout.value_of(own_row, own_column));
    if (index < 0) return 0;
    Code code = reinterpret_cast<const Code*>(atom + layout.values_offset())[index];
    if constexpr (Zero != 0) code ^= Zero;
    if constexpr (dense().has_scales) {
      const u8* scale = atom + scale_offset(own_row, own_column / dense().group_columns);
      return ptx::to_float(code) * ptx::to_float(*reinterpret_cast<const Operand*>(scale));
    } else {
      return ptx::to_float(code) * Scaling::group_scale(weights, row, column / Scaling::layout().group_columns);
    }
  }

 private:
  static constexpr int scale_offset(int row, int group) {
    return bitmaps().scales_offset() + dense().scale_offset(row, group) - dense().value_bytes();
  }

  /// Of a lane's value among those that an atom keeps, or -1.
  static int index_of(const u8* atom, int lane, int value) {
    const u32* all = reinterpret_cast<const u32*>(atom);
    const u32* own = all + value / 32 * warp_size;
    value %= 32;
    if ((own[lane] >> BitmapLayout::bit_of(value) & 1) == 0) return -1;
    const int run = value / bitmaps().run_values() * bitmaps().run_values();
    const u32 before_run = BitmapLayout::bits_before(run);
    const u32 up_to_its_end = BitmapLayout::bits_before(run + bitmaps().run_values());
    int index = ptx::count_bits(own[lane] & BitmapLayout::bits_before(value) & ~before_run);
#pragma unroll 4
    for (int other = 0; other < warp_size; ++other) {
      index += ptx::count_bits(own[other] & (other < lane ? up_to_its_end : before_run));
      if (masks > 1 && own != all) index += ptx::count_bits(all[other]);
    }
    return index;
  }
};

}  // namespace kernels
