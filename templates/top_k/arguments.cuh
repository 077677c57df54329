// What the host passes to a kernel of top-k attention. Each query has `top_k` slots, and each slot the id of a key.
#pragma once

#include "attention/arguments.cuh"

namespace kernels {

/// [batch, heads, tokens, features or slots], with no gaps in the last. Strides are in bytes, and may be zero.
struct TopKTensor {
  const u8* data;
  i64 batch_stride;
  i64 head_stride;
  int token_stride;

  Features of(int sequence, int head) const {
    return {data + sequence * batch_stride + head * head_stride, token_stride};
  }
};

struct TopKSizes {
  int batch;
  int queries;  ///< Of each sequence.
  int keys;     ///< Likewise.
  int top_k;

  /// Negative for padding, which is any id that names no key.
  template <class Id>
  constexpr int key_of(Id id) const {
    return id >= 0 && id < keys ? static_cast<int>(id) : -1;
  }
};

struct TopKOperands {
  TopKSizes sizes;
  TopKTensor q;
  TopKTensor k;
  TopKTensor v;
  TopKTensor ids;
  float scale;
  SoftmaxTotals* statistics;  ///< [batch, queries, heads]. May be null in the forward pass.

  // The backward pass's own.
  TopKTensor out;
  TopKTensor out_gradient;
};

/// The slots, sorted by column. A column is a place in [batch, keys, lists], where there is a list for each head of k,
/// or only one if all heads share their ids.
struct TopKTranspose {
  static constexpr int span = 256;  ///< Columns are cut at the multiples of this among the sorted slots.

  const int* columns;  ///< Of each slot. Those of padding are past the last.
  const int* owners;   ///< Of each slot, as a place in [queries, id heads].
  const int* offsets;  ///< Where each column's slots begin, and then where the padding does.
};

/// A job of for_each.cuh, for each slot. It writes what is sorted into a TopKTranspose.
struct ListTopKSlots {
  int count;
  TopKSizes sizes;
  TopKTensor ids;
  bool is_wide;
  int id_heads;
  int lists;
  int* columns;
  int* owners;

  void operator()(int i) const {
    const int slot = i % sizes.top_k;
    const int owner = i / sizes.top_k % (sizes.queries * id_heads);
    const int sequence = i / sizes.top_k / (sizes.queries * id_heads);
    const int head = owner % id_heads;
    const void* own = ids.of(sequence, head).of(owner / id_heads);
    const int key = sizes.key_of(is_wide ? static_cast<const i64*>(own)[slot] : static_cast<const int*>(own)[slot]);
    columns[i] =
        key < 0 ? sizes.batch * sizes.keys * lists : (sequence * sizes.keys + key) * lists + head / (id_heads / lists);
    owners[i] = owner;
  }
};

/// A query's slots are cut into `splits` pieces. If there are several, their sums go to the workspace, for a merge.
struct TopKArguments {
  TopKOperands operands;
  int splits;
  int piece_slots;
  void* results[2];               ///< [batch, queries, heads, d], or two of [batch, keys, heads of k, d].
  float* partial_sums;            ///< [batch, queries, splits, heads, d], or two sums for each span and head.
  SoftmaxTotals* partial_totals;  ///< [batch, queries, splits, heads]

  // The backward pass's own.
  float* means;  ///< [batch, queries, heads], of the probabilities' gradients.
  TopKTranspose transpose;
  bool is_over_spans;
};

}  // namespace kernels
