// What the host passes to the kernels of attention over a mask.
#pragma once

#include "masks/index.cuh"

namespace kernels::masks {

/// [batch, tokens, heads, d], with strides in bytes. A head's features are adjacent.
struct Heads {
  u8* data = nullptr;
  i64 sequence_bytes = 0;
  i64 token_bytes = 0;
  i64 head_bytes = 0;

  u8* of(int sequence, int token, int head) const {
    return data + sequence * sequence_bytes + token * token_bytes + head * head_bytes;
  }
};

/// [batch, heads, rows, columns], with strides in elements, which may be zero.
struct Bias {
  const void* data = nullptr;
  i64 sequence_stride = 0;
  i64 head_stride = 0;
  int row_stride = 0;
  int column_stride = 0;
};

/// Which scores are dropped. It is a hash of their place, so each kernel finds the same ones with nothing stored.
struct Dropout {
  const u64* seed = nullptr;
  u32 threshold = 0;
  float kept_factor = 1;

  static constexpr Dropout with_chance(float chance, const u64* seed) {
    if (chance >= 1) return {seed, 0, 0};
    return {seed, static_cast<u32>(chance * 0x1p32), 1 / (1 - chance)};
  }

  /// `plane` counts the heads of all sequences. This is SplitMix64.
  static constexpr u64 key_of(u64 seed_value, int plane) {
    u64 bits = seed_value + (plane + u64{1}) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  /// Every score needs one, so it works in 32 bits: MurmurHash3's finaliser, less a last step that spares the top bits.
  constexpr bool keeps(u64 key, u32 row, u32 column) const {
    u32 bits = (static_cast<u32>(key) + row * 0x9e3779b1) ^ (static_cast<u32>(key >> 32) + column * 0x27d4eb2f);
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    return (bits ^ bits >> 13) * 0xc2b2ae35 >= threshold;
  }
};

/// Beside a huge score, a row's log-sum-exp loses the total, so the backward pass reads its two terms.
struct Statistics {
  float lse;         ///< It is -inf for a row that keeps nothing.
  float top;         ///< In the units of masks/scores.cuh.
  float log2_total;  ///< Of the weights, the top one of which is 1.
};

/// What the backward pass needs of 16 rows. Each head has them for whole tiles.
struct alignas(16) RowTerms {
  static constexpr int rows = 16;

  float top[rows];
  float log2_total[rows];
  float delta[rows];  ///< The mean gradient of the row's probabilities, less that of its log-sum-exp.
};

/// The most features that quantised attention takes. Each token's codes have room for so many.
constexpr int coded_features = 128;

/// For one head of k. Keys lose their mean and are divided by the balance, and queries are multiplied by it.
struct Smoothing {
  float mean[coded_features];
  float balance[coded_features];
};

struct alignas(8) ValueScale {
  float scale;
  float inverse;
};

struct alignas(16) TileScales {
  float keys[4];  ///< Of those that lane t of four meets.
  ValueScale values;
};

/// What masks/quantise.cuh leaves in the workspace. Each head has whole tiles.
struct Codes {
  Heads k;  ///< int8
  Heads v;  ///< fp8. Each tile is transposed, so that its "tokens" are features.
  Smoothing* smoothing = nullptr;
  TileScales* tile_scales = nullptr;
};

/// What a kernel was not compiled for is null.
struct Operands {
  MaskIndex mask;
  int batch = 1;
  int heads = 1;
  int key_heads = 1;  ///< Each serves that many adjacent heads of q as make up `heads`.
  Heads q;
  Heads k;
  Heads v;
  Heads out;
  Statistics* statistics = nullptr;  ///< [batch, rows, heads]. It may be null in the forward pass.
  float scale = 1;                   ///< Above zero.
  Bias bias;
  Dropout dropout;
  Codes codes;

  // The backward pass's own.
  Heads out_gradient;
  Heads q_gradient;
  Heads k_gradient;
  Heads v_gradient;
  const float* lse_gradient = nullptr;  ///< [batch, rows, heads], or null.
  void* bias_gradient = nullptr;        ///< [batch, heads, rows, columns], or null. Tiles not listed are not written.
  RowTerms* row_terms = nullptr;

  constexpr int group() const { return heads / key_heads; }
  constexpr int plane(int sequence, int head) const { return sequence * heads + head; }
  constexpr int key_plane(int sequence, int key_head) const { return sequence * key_heads + key_head; }

  TileScales* tile_scales_of(int sequence, int key_head) const {
    return codes.tile_scales + i64{key_plane(sequence, key_head)} * mask.shape.lines(true);
  }

  RowTerms* terms_of(int sequence, int head, int row) const {
    return row_terms +
           (i64{plane(sequence, head)} * mask.shape.lines(false) * (tile_size / RowTerms::rows) + row / RowTerms::rows);
  }
};

/// A sweep multiplies a block's `own` tokens by those that are `streamed` past them.
///
///   pass        own                 streamed            results
///   forward     q                   k, v                out
///   by rows     q, out's gradient   k, v                q's gradient
///   by columns  k, v                q, out's gradient   k's and v's gradients
struct SweepArguments {
  Operands call;
  Heads own[2];
  Heads streamed[2];
  Heads results[2];
  int items;
  int planes_together;  ///< Those whose streamed operands fit in L2 at once.
};

struct WarpgroupSweepArguments {
  TensorMap own[2];
  TensorMap streamed[2];
  SweepArguments sweep;
};

}  // namespace kernels::masks
