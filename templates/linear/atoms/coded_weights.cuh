// Reads atoms of codes, which each lane dequantises to operands in its registers, for mma and wgmma alike.
#pragma once

#include "linear/atoms/atom_weights.cuh"
#include "linear/atoms/codes.cuh"
#include "ptx/wgmma_registers.cuh"

namespace kernels {

template <class Scaling, AtomLayout Layout>
struct CodedWeights : AtomProducts<Scaling, Layout> {
  using Base = AtomProducts<Scaling, Layout>;
  using Base::layout;
  using Base::tile_fragments;
  using typename Base::Fragments;
  using typename Base::Operand;
  using Code = typename Scaling::Code;

  static constexpr int groups = Layout.groups();
  static constexpr int vectors = Layout.value_bytes() / warp_size / sizeof(Words4);

  /// What dequantises a group's codes.
  using Levels = typename Conditional<is_same<Operand, fp8>, Fp8Levels, Int8Levels>::Type;
  using Widened = typename Conditional<Scaling::layout().is_normalised, SubnormalCodes<Layout.has_zero_points>,
                                       WidenedCodes<Code, Operand, Layout.has_scales, Layout.has_zero_points>>::Type;
  using Group = typename Conditional<Scaling::has_two_levels, Levels, Widened>::Type;

  /// One lane's share.
  struct Atom {
    Words4 codes[vectors];
    typename Base::Metadata metadata;
    u32 scales[groups];
    u32 zero_points[groups];
  };

  static Atom read(const void* shared, int lane) {
    const u8* bytes = static_cast<const u8*>(shared);
    const auto word_at = [&](int offset) { return *reinterpret_cast<const u32*>(bytes + offset); };
    Atom atom{.metadata = Base::read_metadata(shared, lane)};
#pragma unroll
    for (int i = 0; i < vectors; ++i)
      atom.codes[i] = *reinterpret_cast<const Words4*>(bytes + layout().stored_word_offset(lane, 4 * i));
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      if constexpr (Layout.has_scales) atom.scales[i] = word_at(layout().scale_offset(lane / 4 * 2, i));
      if constexpr (Layout.has_zero_points) atom.zero_points[i] = word_at(layout().zero_point_offset(lane / 4 * 2, i));
    }
    return atom;
  }

  static Fragments decode(const Atom& atom, int tile) {
    constexpr int parts = Layout.operand_bits / Layout.value_bits;
    constexpr int group_words = 4 * Layout.fragments() / groups;

    Fragments fragments{
        .metadata = {atom.metadata.at[Base::metadata_word(tile, 0)], atom.metadata.at[Base::metadata_word(tile, 1)]}};
#pragma unroll
    for (int i = 0; i < 4 * tile_fragments; ++i) {
      const int word = 4 * tile_fragments * tile + i;
      const Group group(atom.scales[word / group_words], atom.zero_points[word / group_words]);  // Computed only once.
      fragments.values[i / 4].at[i % 4] =
          group.dequantise(atom.codes[word / parts / 4].at[word / parts % 4], word % parts, i % 2);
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
    if (place.bit < 0) return 0;
    const auto field = [&](int bit, int bits) { return place.template at<u8>(bit / 8) >> bit % 8 & ((1 << bits) - 1); };
    const int group = column % Base::columns / Layout.group_columns;
    const int scale_at = layout().scale_offset(row % AtomLayout::rows, group);

    if constexpr (is_same<Operand, fp8>) {
      const int sign = 1 - 2 * field(AtomLayout::sign_bit(place.bit), 1);
      return Scaling::operand(sign * field(AtomLayout::magnitude_bit(place.bit), 3),
                              ptx::to_float(place.template at<fp16>(scale_at)));
    } else if constexpr (is_same<Operand, int8>) {
      return (field(place.bit, 4) - field(8 * scale_at + 8, 8)) * field(8 * scale_at, 8);
    } else {
      const int stored = field(place.bit, Layout.value_bits);
      float code =
          is_same<Code, fp8> ? ptx::to_float(fp8{static_cast<u8>(stored)}) : stored - (1 << (Layout.value_bits - 1));
      if constexpr (Layout.has_zero_points) {
        code -= ptx::to_float(place.template at<Operand>(layout().zero_point_offset(row % AtomLayout::rows, group)));
      }
      if constexpr (Scaling::layout().is_normalised) code *= 0x1p-133F;
      return code * (Layout.has_scales ? ptx::to_float(place.template at<Operand>(scale_at))
                                       : Base::block_scale(weights, row, column));
    }
  }
};

}  // namespace kernels
