// Reads atoms whose codes lie in planes, as linear/atoms/coded_weights.cuh does others.
#pragma once

#include "linear/atoms/atom_weights.cuh"
#include "linear/atoms/plane_codes.cuh"
#include "ptx/wgmma_registers.cuh"

namespace kernels {

template <class Scaling, AtomLayout Layout>
struct PlaneWeights : AtomProducts<Scaling, Layout> {
  using Base = AtomProducts<Scaling, Layout>;
  using Base::layout;
  using Base::tile_fragments;
  using typename Base::Fragments;
  using typename Base::Operand;
  using Code = typename Scaling::Code;

  static constexpr int word_codes = 32 / Layout.operand_bits;

  /// One lane's share.
  struct Atom {
    u32 codes[Layout.lane_words()];
    typename Base::Metadata metadata;
    u32 scales[larger(Layout.scale_words(), 1)];
  };

  static Atom read(const void* shared, int lane) {
    const u8* bytes = static_cast<const u8*>(shared);
    Atom atom{.metadata = Base::read_metadata(shared, lane)};
    load<Layout.lane_words()>(atom.codes, [&](int word) { return bytes + layout().stored_word_offset(lane, word); });
    load<Layout.scale_words()>(atom.scales,
                               [&](int word) { return bytes + layout().scale_offset(lane / 4 * 2, 0) + 4 * word; });
    return atom;
  }

  static Fragments decode(const Atom& atom, int tile) {
    constexpr int group_words = 4 * Layout.fragments() / Layout.groups();

    Fragments fragments{
        .metadata = {atom.metadata.at[Base::metadata_word(tile, 0)], atom.metadata.at[Base::metadata_word(tile, 1)]}};
#pragma unroll
    for (int i = 0; i < 4 * tile_fragments; ++i) {
      const int word = 4 * tile_fragments * tile + i;
      const u32 codes = rotated([&](int stored) { return atom.codes[stored]; }, word * word_codes);
      fragments.values[i / 4].at[i % 4] =
          group_of(atom, word / group_words).dequantise(codes, word_codes == 4 ? word % 2 : word, i % 2);
    }
    return fragments;
  }

  // For wgmma.

  using Fetched = Atom;
  static constexpr bool products_read_fetched = Layout.sparse;

  static Fetched fetch(const void* shared, int lane) { return read(shared, lane); }
  static void expand(const Fetched& atom, int k_block, Fragments& expanded) { expanded = decode(atom, k_block); }

  // For any kernel.

  static float weight(const u8* weights, int row, int column) {
    const typename Base::Place place(weights, row, column);
    if (place.value < 0) return 0;
    row %= AtomLayout::rows;
    const int lane = layout().lane_of(row, place.value);
    const int index = layout().lane_code(row, place.value);
    const u32 word =
        rotated([&](int stored) { return place.template at<u32>(layout().stored_word_offset(lane, stored)); }, index);
    const CodePlace bits = layout().planes().place(index % CodePlanes::codes);
    constexpr u32 top = 1 << (Layout.value_bits - 1);
    const u32 stored = (word >> bits.low_bit & (top - 1)) | (word >> bits.top_bit & 1) * top;
    float code = Number<Code>::in_word(layout().planes().portable(stored), 0);

    const int group = column % Base::columns / Layout.group_columns;
    if constexpr (Layout.has_zero_points)
      code -= ptx::to_float(place.template at<Operand>(layout().zero_point_offset(row, group)));
    return Layout.has_scales ? scaled(code, place, layout().scale_offset(row, group)) : code;
  }

 private:
  static constexpr bool is_normalised = Scaling::layout().is_normalised;
  static constexpr u32 both = CodePlanes::both;

  /// In loads as wide as they can be.
  template <int Count, class Address>
  static void load(u32* words, Address address_of) {
    const auto take = [&]<int Width>(int first, const Vector<u32, Width>* /*type*/) {
      const auto loaded = *reinterpret_cast<const Vector<u32, Width>*>(address_of(first));
#pragma unroll
      for (int i = 0; i < Width; ++i) words[first + i] = loaded.at[i];
    };
#pragma unroll
    for (int first = 0; first + 4 <= Count; first += 4) take(first, static_cast<const Vector<u32, 4>*>(nullptr));
    if constexpr (Count & 2) take(Count & ~3, static_cast<const Vector<u32, 2>*>(nullptr));
    if constexpr (Count & 1) take(Count - 1, static_cast<const Vector<u32, 1>*>(nullptr));
  }

  /// The word in which one of a lane's codes lies in its place. `stored(i)` is the lane's word i.
  template <class Stored>
  static u32 rotated(Stored stored, int code) {
    constexpr CodePlanes planes = Layout.planes();
    const int first = code / CodePlanes::codes * planes.bits;
    const CodePlace place = planes.place(code % CodePlanes::codes);
    if (planes.merged_words() == 0 || place.word < planes.bits)
      return rotate_left(stored(first + place.word), place.rotation);
    u32 merged = 0;
#pragma unroll
    for (int i = 0; i < planes.planes(); ++i) {
      const Plane plane = planes.plane(place.word - planes.bits, i);
      // A shift can go to the multiplier, which has less to do than the logic unit.
      const bool is_shift = plane.rotation > 0 && plane.mask << (32 - plane.rotation) == 0;
      const u32 word = is_shift ? stored(first + plane.word) << plane.rotation
                                : rotate_left(stored(first + plane.word), plane.rotation);
      merged = i == 0 ? word : ptx::select_bits(plane.mask, word, merged);
    }
    return rotate_left(merged, place.rotation);
  }

  /// What dequantises a group's codes. The compiler computes it only once.
  static auto group_of(const Atom& atom, int group) {
    if constexpr (is_same<Operand, fp8>) {
      return MxLevels(atom.scales[group / 2], group % 2);
    } else if constexpr (is_same<Code, nf4>) {
      return Nf4Codes<Operand>(atom.scales[2 * group], atom.scales[2 * group + 1]);
    } else if constexpr (is_same<Code, fp4>) {
      return FloatCodes<codecs::Fp4, Operand, true, true>(widened(atom.scales[group / 2], group % 2), 0);
    } else if constexpr (is_same<Code, fp6>) {
      return FloatCodes<codecs::Fp6, Operand, Layout.has_scales, false>(atom.scales[group], 0);
    } else {
      const int zero_points = Layout.has_scales && Layout.has_zero_points ? Layout.groups() : 0;
      return IntegerCodes<Layout.value_bits, Operand, Layout.has_scales, Layout.has_zero_points, is_normalised>(
          atom.scales[group], atom.scales[zero_points + group]);
    }
  }

  /// The first or second of each row's two scales of a byte, as a pair of operands.
  static u32 widened(u32 scales, int second) {
    constexpr u32 mask = (0xff << Layout.scale_rotation()) * both;
    if (second) scales = ptx::permute_bytes(scales, 0, 0x2301);
    if constexpr (Layout.scale_type == AtomScales::e4m3 && !Layout.is_fp16) {
      return ptx::and_xor(scales, mask, 0x7000 * both);
    } else if constexpr (Layout.scale_type == AtomScales::e8m0 && Layout.is_fp16) {
      // A bf16 number with a small exponent has the fields of an fp16 one, subnormals and all.
      constexpr u32 factor = HalfFormat<bf16>::power_of_two(-112) * both;
      return ptx::multiply_pairs<bf16>(ptx::multiply_pairs<bf16>(scales & mask, factor), factor) << 3;
    } else {
      return scales & mask;
    }
  }

  static float scaled(float code, const typename Base::Place& place, int offset) {
    if constexpr (Layout.scale_type == AtomScales::halves) {
      return code * (is_normalised ? 0x1p-133F : 1) * ptx::to_float(place.template at<Operand>(offset));
    } else if constexpr (Layout.scale_type == AtomScales::floats) {
      return code * place.template at<float>(offset);
    } else {
      const u32 byte = place.template at<u16>(offset & ~1) * both >> (Layout.scale_rotation() + offset % 2 * 8) & 0xff;
      if constexpr (Layout.scale_type == AtomScales::e4m3)
        return code * 0x1p-14F * ptx::to_float(fp16{static_cast<u16>(byte << 7)});
      return code * (is_normalised ? 0x1p-126F : 1) * Number<e8m0>::in_word(byte, 0);
    }
  }
};

}  // namespace kernels
