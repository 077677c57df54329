// Makes the codes of quantised attention, after SageAttention2 (Zhang and others, 2024): int8 for k, and fp8 for v.
// Those of q are left to masks/warpgroup/query_codes.cuh.
//
// A few features of q and k are often far larger than the rest, and would use up the codes. Taking one vector from all
// keys changes no softmax, and neither does moving a factor from a feature of k to that of q. So both are smoothed.
#pragma once

#include "masks/arguments.cuh"
#include "masks/codes.cuh"
#include "ptx/thread.cuh"

namespace kernels::masks {

constexpr int pieces = coded_features / 8;

/// A block for each head of k. Any smoothing is exact, so it reads only a sample of the tokens.
template <class Config>
void find_smoothing(const Operands& call) {
  constexpr int teams = Config::threads / pieces;
  constexpr int in_flight = 8;
  constexpr int samples = 2 * in_flight * teams;
  auto& partial = ptx::shared_memory<float[teams][3][coded_features]>();
  const MaskShape& shape = call.mask.shape;
  const int sequence = ptx::block_index() / call.key_heads, head = ptx::block_index() % call.key_heads;
  const int team = ptx::thread_index() / pieces, piece = ptx::thread_index() % pieces;
  const u32 group = call.group();
  ptx::wait_for_previous_kernel();

  float sums[3][8] = {};  // Of keys, of their squares, and of the queries' squares.
#pragma unroll 1
  for (u32 first = team; first < samples; first += in_flight * teams) {
    Piece<Config> keys[in_flight], queries[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const u32 sample = first + i * teams;
      const int column = u64{sample} * shape.columns / samples, row = u64{sample} * shape.rows / samples;
      keys[i] = load_piece<Config>(call.k, sequence, column, shape.columns, head, piece);
      queries[i] = load_piece<Config>(call.q, sequence, row, shape.rows, head * group + sample % group, piece);
    }
#pragma unroll
    for (int i = 0; i < 8 * in_flight; ++i) {
      const float key = keys[i / 8][i % 8], query = queries[i / 8][i % 8];
      sums[0][i % 8] += key, sums[1][i % 8] += key * key, sums[2][i % 8] += query * query;
    }
  }
#pragma unroll
  for (int i = 0; i < 3 * 8; ++i) partial[team][i / 8][8 * piece + i % 8] = sums[i / 8][i % 8];
  ptx::sync_block();

  const int feature = ptx::thread_index();
  if (feature >= coded_features) return;
  float means[3] = {};
  for (int i = 0; i < teams; ++i) {
    for (int j = 0; j < 3; ++j) means[j] += partial[i][j][feature] / samples;
  }
  const float ratio = (means[1] - means[0] * means[0]) / means[2];
  Smoothing& smoothing = call.codes.smoothing[ptx::block_index()];
  smoothing.mean[feature] = 0 * means[0] == 0 ? means[0] : 0;
  smoothing.balance[feature] =
      ptx::inverse_root(ptx::inverse_root(ratio == ratio ? smaller(larger(ratio, 0x1p-24F), 0x1p24F) : 1));
}

/// A block makes the codes of one tile of one head. A thread holds a piece of 16 tokens.
template <class Config>
class TileQuantiser {
  static constexpr int held = tile_size * pieces / Config::threads;
  static_assert(held == 16);

 public:
  TileQuantiser(const Operands& call, int number)
      : call_(call),
        tokens_(call.mask.shape.columns),
        head_(number % call.key_heads),
        tile_(number / call.key_heads % call.mask.shape.lines(true)),
        sequence_(number / call.key_heads / call.mask.shape.lines(true)) {}

  /// Warp t takes the keys that lane t of four will meet, and gives them one scale.
  void quantise_keys() {
    const Smoothing& smoothing = call_.codes.smoothing[call_.key_plane(sequence_, head_)];
    const int piece = thread_ % pieces;
    const PieceFloats mean = PieceFloats::of(smoothing.mean, piece);
    PieceFloats factors = PieceFloats::of(smoothing.balance, piece);
    for (float& factor : factors.at) factor = ptx::exact_divide(1, factor);
#pragma unroll
    for (int i = 0; i < held; ++i)
      held_[i] = load_piece<Config>(call_.k, sequence_, lane_token(i), tokens_, head_, piece);
    const auto smoothed = [&](int i) {
      PieceFloats smooth;
#pragma unroll
      for (int j = 0; j < 8; ++j)
        smooth.at[j] = lane_token(i) < tokens_ ? (held_[i][j] - mean.at[j]) * factors.at[j] : 0;
      return smooth;
    };
    u32 top = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      for (const float value : smoothed(i).at) top = larger(top, size_bits(value));
    }
    const float scale = scale_for(ptx::warp_maximum(top), 127);
#pragma unroll
    for (int i = 0; i < held; ++i) {
      reinterpret_cast<Vector<u32, 2>*>(call_.codes.k.of(sequence_, lane_token(i), head_))[piece] =
          integer_codes(smoothed(i), ptx::fast_divide(1, scale));
    }
    if (thread_ % warp_size == 0) call_.tile_scales_of(sequence_, head_)[tile_].keys[thread_ / warp_size] = scale;
  }

  /// The tile has one scale. Every 16 tokens go in the order in which the lanes hold their weights.
  void quantise_values() {
    auto& tops = ptx::shared_memory<u32[Config::threads / warp_size]>();
    const int sixteen = thread_ % 8, piece = thread_ / 8;
    u32 top = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      held_[i] = load_piece<Config>(call_.v, sequence_, tile_ * tile_size + 16 * sixteen + i, tokens_, head_, piece);
    }
#pragma unroll
    for (int i = 0; i < 8 * held; ++i) top = larger(top, size_bits(held_[i / 8][i % 8]));
    top = ptx::warp_maximum(top);
    if (thread_ % warp_size == 0) tops[thread_ / warp_size] = top;
    ptx::sync_block();
    for (const u32 other : tops) top = larger(top, other);
    const float scale = scale_for(top, 448), inverse = ptx::fast_divide(1, scale);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const auto pair = [&](int i) { return ptx::round_to_fp8_pair(held_[i][j] * inverse, held_[i + 1][j] * inverse); };
      Words4 codes;
#pragma unroll
      for (int t = 0; t < 4; ++t) codes.at[t] = pair(2 * t) | pair(8 + 2 * t) << 16;
      reinterpret_cast<Words4*>(call_.codes.v.of(sequence_, tile_ * tile_size + 8 * piece + j, head_))[sixteen] = codes;
    }
    if (thread_ == 0) call_.tile_scales_of(sequence_, head_)[tile_].values = {scale, inverse};
  }

 private:
  int lane_token(int i) const { return tile_ * tile_size + 8 * i + thread_ / pieces; }

  const Operands& call_;
  const int tokens_;
  const int head_;
  const int tile_;
  const int sequence_;
  const int thread_ = ptx::thread_index();
  Piece<Config> held_[held];
};

/// The tiles of k, and then those of v.
template <class Config>
void quantise_tiles(const Operands& call) {
  const int tiles = call.batch * call.key_heads * call.mask.shape.lines(true);
  TileQuantiser<Config> quantiser(call, ptx::block_index() % tiles);
  ptx::wait_for_previous_kernel();
  ptx::block_index() < tiles ? quantiser.quantise_keys() : quantiser.quantise_values();
}

}  // namespace kernels::masks
