// What the gradient's kernels on the tensor cores have in common: a step's weights, and a warp's part of dx.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/gradient/scattered.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// The atoms of a tile's columns, in the rows that meet one step of dy. Scattered weights have a DenseSlice in
/// each one's place, which holds only those rows.
///
///   | atom 0 of strip 0 | of strip 1 | ... | atom 1 of strip 0 | ... |
template <class Config>
struct StepAtoms {
  static constexpr int slice_strips = Config::scatters ? 1 : Config::row_step;
  static constexpr int strips = gradient_step / gradient_slice * slice_strips;
  static constexpr int across = Config::column_tile / Config::atom_columns;
  static constexpr int bytes = across * strips * Config::atom_bytes;

  alignas(16) u8 data[bytes];

  u8* atom(int column, int strip) { return data + (column * strips + strip) * Config::atom_bytes; }

  /// Each warp of four makes a slice.
  void scatter(const GradientArguments& call, int step, int tile_column) {
    const int slice = ptx::thread_index() / warp_size % strips;
    reinterpret_cast<DenseSlice<Config>*>(atom(0, slice))
        ->fill(call, step * gradient_step + slice * gradient_slice, tile_column);
  }
};

/// 32 columns of dx by `warp_tokens`. Where there are more warps than the tile's columns need, they divide its tokens.
template <class Config>
class GradientWarpTile {
  using T = typename Config::Value;

 public:
  static constexpr int slices = gradient_step / gradient_slice;

  float accum[2][Config::warp_tokens / 2] = {};

  GradientWarpTile(const GradientArguments& call, int tile_column)
      : call_(call), column_(tile_column + thread_ / 4 * 4), transposed_(call, column_, thread_ % warp_size) {}

  TransposedSlice weights(StepAtoms<Config>& atoms, int step, int slice) {
    const int step_row = call_.first_row + step * gradient_step * Config::row_step;
    return transposed_.slice(atoms.atom(thread_ / Config::atom_columns, slice * atoms.slice_strips), step_row, slice);
  }

  void store(i64 warp_token) const {
    if (column_ >= Config::k) return;
    const i64 first_token = warp_token + thread_ % 4 * 2;
    const int tokens = static_cast<int>(smaller<i64>(call_.m - first_token, Config::warp_tokens));
    T* dx = static_cast<T*>(call_.dx) + first_token * Config::k;
    const auto for_each_token = [&](int column, auto visit) {
#pragma unroll
      for (int i = 0; i < Config::warp_tokens / 4; ++i) {
        const int token = i / 2 * 8 + i % 2;
        const int at = i / 2 * 4 + i % 2;
        const float sums[] = {accum[0][at], accum[0][at + 2], accum[1][at], accum[1][at + 2]};
        if (token < tokens) visit(dx + column + i64{token} * Config::k, sums);
      }
    };
    if constexpr (!Config::permutes && Config::k % 4 == 0) {
      using Four = Packed<T, 4>;
      for_each_token(column_, [](T* to, const float* sums) { *reinterpret_cast<Four*>(to) = Four::rounded(sums); });
    } else {
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        if (column_ + own >= Config::k) break;
        for_each_token(source_column<Config>(call_.weights, column_ + own),
                       [&](T* to, const float* sums) { *to = round_to<T>(sums[own]); });
      }
    }
  }

 private:
  const GradientArguments& call_;
  const int thread_ = ptx::thread_index() % Config::column_tile;
  const int column_;
  typename Config::template Transposed<Config> transposed_;
};

}  // namespace kernels
