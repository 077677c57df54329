// A block quantises its own queries, where they lie in shared memory, since no other reads them.
#pragma once

#include "masks/codes.cuh"
#include "masks/strip.cuh"

namespace kernels::masks {

/// Of a lane's two rows.
struct QueryScales {
  float scales[2];
  float offsets[2];  ///< The query's score for the mean key, if the call wants statistics.
};

/// A warp leaves its strip's codes in the tile's first panel. A lane has 16 features of each panel, for its two rows.
template <class Config>
QueryScales quantise_queries(Tile<tile_size, Config::own_panels>& tile, const Operands& call, const Item& item) {
  constexpr int held = 2 * Config::own_panels;
  const Smoothing& smoothing = call.codes.smoothing[call.key_plane(item.sequence, item.key_head(call))];
  const auto piece_of = [](int i) { return i / 2 * 8 + ptx::thread_index() % 4 * 2 + i % 2; };
  Piece<Config> queries[2][held];
#pragma unroll
  for (int i = 0; i < 2 * held; ++i) {
    queries[i / held][i % held] =
        reinterpret_cast<Piece<Config>&>(*tile.piece(own_token(i / held), piece_of(i % held)));
  }
  ptx::sync_warp();

  QueryScales found = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    PieceFloats smooth[held];
    u32 top = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      smooth[i] = PieceFloats::of(smoothing.balance, piece_of(i));
#pragma unroll
      for (int j = 0; j < 8; ++j) top = larger(top, size_bits(smooth[i].at[j] *= queries[half][i][j]));
    }
    for (int bits = 1; bits < 4; bits *= 2) top = larger(top, ptx::as_bits(ptx::exchange(ptx::as_float(top), bits)));
    found.scales[half] = scale_for(top, 127);
#pragma unroll
    for (int i = 0; i < held; ++i) {
      reinterpret_cast<Vector<u32, 2>*>(tile.piece(own_token(half), piece_of(i) / 2))[i % 2] =
          integer_codes(smooth[i], ptx::fast_divide(1, found.scales[half]));
    }
  }
  if (call.statistics == nullptr) return found;

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float offset = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const PieceFloats mean = PieceFloats::of(smoothing.mean, piece_of(i));
#pragma unroll
      for (int j = 0; j < 8; ++j) offset += queries[half][i][j] * mean.at[j];
    }
    for (int bits = 1; bits < 4; bits *= 2) offset += ptx::exchange(offset, bits);
    found.offsets[half] = offset * call.scale;
  }
  return found;
}

}  // namespace kernels::masks
