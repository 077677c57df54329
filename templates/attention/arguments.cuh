// What the host passes to an attention kernel.
#pragma once

#include "base.cuh"
#include "graph/index.cuh"

namespace kernels {

/// Which edges are dropped. It is a hash, so the backward pass finds the same ones with nothing stored.
struct Dropout {
  const u64* seed;
  u32 threshold;
  float kept_factor;

  static constexpr Dropout with_chance(float chance, const u64* seed) {
    if (chance >= 1) return {seed, 0, 0};
    return {seed, static_cast<u32>(chance * 0x1p32), 1 / (1 - chance)};
  }

  /// What multiplies a probability. `index` counts the heads of each edge, in the caller's order. This is SplitMix64.
  constexpr float factor(u64 seed_value, u64 index) const {
    u64 bits = (seed_value ^ seed_value >> 32) * 0xd6e8feb86659fd93 + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits >> 32 >= threshold ? kept_factor : 0;
  }
};

/// As in csr/scores.cuh.
enum class Scoring { dot, gat, gatv2 };

/// Each of the first `count` nodes gets an edge from itself. Their ids, and their places in CSR, follow all others.
struct SelfLoops {
  int count;
  int first_id;

  /// Of all the edges.
  constexpr int end() const { return first_id + count; }
};

/// Heads · d values for each node or edge.
struct Features {
  const u8* data;
  int stride_bytes;

  const u8* of(int node) const { return data + u64{static_cast<u32>(node)} * static_cast<u32>(stride_bytes); }
};

/// What a softmax keeps of a row. In the caller's statistics, `total` is its reciprocal.
struct alignas(8) SoftmaxTotals {
  float top;
  float total;  ///< Of exp(score - top).
};

/// What the backward pass over rows leaves for the one over columns, for each edge and head.
struct alignas(8) EdgeFactors {
  float of_sum;  ///< In the key's gradient: that of the score's sum, times the scale.
  float weight;  ///< In the value's.
};

/// What projection.cuh lists for each edge. A self-loop that is replaced has a negative column.
struct alignas(16) EdgeEnds {
  int row;
  int column;
  int id;
};

/// The operands that a kernel was not compiled for are null.
struct AttentionOperands {
  Features q;
  Features k;
  Features v;
  Features edge_key;
  Features edge_value;
  const void* bias;
  float scale;
  Dropout dropout;
  SoftmaxTotals* statistics;  ///< May be null in a forward pass with no weights.
  const float* att;
  float negative_slope;
  SelfLoops loops;
  float* weights;
  bool weights_after_dropout;

  // The backward pass's own. That of the log-sum-exp, and those of the edges' operands, may be null.
  Features out;
  Features out_gradient;
  const float* weights_gradient;
  const float* log_sum_exp_gradient;
  void* bias_gradient;
  void* edge_key_gradient;
  void* edge_value_gradient;
  float* att_gradient;
};

constexpr int most_merging_ways = 4;

/// How many threads of merge.cuh share each of `sums`. Several pay only while they all run at once.
constexpr int merging_ways(i64 sums) { return sums <= 24 << 10 ? most_merging_ways : 1; }

/// A kernel sweeps over an index and makes one or two sums for each row and head. Those of a piece that is a whole row
/// are rounded and go to `results`. The others go to the workspace, for `merge`.
struct AttentionArguments {
  AttentionOperands operands;
  GraphIndex index;
  void* results[2];               ///< Each is [rows, heads, d].
  float* partial_sums;            ///< [slots, rows of a piece, heads, sums, d]
  SoftmaxTotals* partial_totals;  ///< [slots, rows of a piece, heads]
  EdgeFactors* edge_factors;      ///< [edges in CSR's order, heads]
  float* weight_sums;             ///< [rows, heads], as weights.cuh leaves them.
  float* partial_att;             ///< As in att.cuh.
  i64 att_blocks;                 ///< That leave a part of it.
  const int* row_edge_ids;        ///< The `edge_ids` of CSR, for a sweep over the transpose.

  // What projection.cuh writes, in CSR's order.
  EdgeEnds* edge_ends;  ///< [edges]
  float* edge_scores;   ///< [edges, heads]
  u8* positive_inputs;  ///< [edges, heads, ⌈d / 8⌉], with a bit for each feature.
};

}  // namespace kernels
