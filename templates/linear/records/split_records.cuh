// Multiplies fp32 records of any pattern as several products in bf16.
//
// Each number is the sum of `Parts`, and each part is 2⁸ times smaller than the one before. Part i of a weight meets
// part j of x unless i + j ≥ Parts. So three parts make six products, which leave out less than fp32 rounds away, and
// two make three.
//
// A k-block is one span, and each part of its x is half a tile. The smallest terms go first, since the tensor cores
// truncate each to the precision of the sum so far. That is also the order of the parts of x.
#pragma once

#include "linear/records/record_atoms.cuh"
#include "linear/records/span.cuh"

namespace kernels {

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

  static void multiply(float* sums, const Fragments& weights, int half, const Words4& x) {
#pragma unroll
    for (int part = half; part >= 0; --part) {
      ptx::mma<bf16>(sums, weights.values[part][0], x.at[0], x.at[1]);
      ptx::mma<bf16>(sums, weights.values[part][1], x.at[2], x.at[3]);
    }
  }

  template <bool Fresh, int Count>
  static void start_products(float (&sums)[Count], const void* /*slab*/, const typename Base::Fetched& /*atom*/,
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
        half == 0 ? ptx::wgmma<bf16, Fresh>(sums, weights.values[part][0], x)
                  : ptx::wgmma<bf16>(sums, weights.values[part][0], x);
        ptx::wgmma<bf16>(sums, weights.values[part][1], x + Base::x_step);
      }
    }
  }
};

}  // namespace kernels
