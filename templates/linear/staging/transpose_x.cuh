// Transposes x, or its codes, so that a band can gather each column that it keeps in pieces of 16 bytes.
//
// A thread makes one such piece of each of eight columns, and a block is a square of `side` threads each way. Pieces
// pass through shared memory, so that both loads and stores are whole lines. The last tokens go first, to leave the
// first in L2.
#pragma once

#include "linear/staging/arguments.cuh"
#include "linear/staging/x_row.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// Eight columns of as many tokens as make a piece.
template <class T>
class TokenPatch {
 public:
  static constexpr int tokens = sizeof(Words4) / sizeof(T);

  /// With zeros past `own_tokens` and `columns`.
  TokenPatch(const T* from, i64 stride, i64 own_tokens, int columns) {
    if (columns >= piece_columns && own_tokens >= tokens && holds_aligned_pieces(from) && stride % piece_columns == 0) {
#pragma unroll
      for (int i = 0; i < tokens; ++i) rows_[i] = *reinterpret_cast<const XPiece<T>*>(from + i * stride);
    } else {
#pragma unroll
      for (int i = 0; i < tokens; ++i) {
        rows_[i] = __builtin_bit_cast(XPiece<T>, load_some(from + i * stride, i < own_tokens ? columns : 0));
      }
    }
  }

  /// In TransposedXTile's order of tokens.
  Words4 piece(int column) const {
    constexpr int per_word = values_per_word<T>;
    Words4 words = {};
#pragma unroll
    for (int i = 0; i < tokens; ++i) {
      const int place = i % 8 * (tokens / 8) + i / 8;
      const auto value = static_cast<T>(rows_[i].words.at[column / per_word] >> column % per_word * (32 / per_word));
      words.at[place / per_word] |= u32{value} << place % per_word * (32 / per_word);
    }
    return words;
  }

 private:
  XPiece<T> rows_[tokens];
};

template <class Config>
void transpose_x(const StagingArguments& arguments) {
  using T = typename Config::Value;
  constexpr int side = Config::side;
  constexpr int tokens = TokenPatch<T>::tokens;
  constexpr u32 column_blocks = ceil_div(Config::k, side * piece_columns);
  const u32 block = ptx::block_count() - 1 - ptx::block_index();
  const int slow = ptx::thread_index() / side;
  const int fast = ptx::thread_index() % side;
  const auto token_at = [&](int i) { return (i64{block / column_blocks} * side + i) * tokens; };
  const auto column_at = [&](int i) { return static_cast<int>(block % column_blocks * side + i) * piece_columns; };
  auto& pieces = ptx::shared_memory<Words4[piece_columns][side][side]>();

  ptx::wait_for_previous_kernel();
  const TokenPatch<T> patch(static_cast<const T*>(arguments.x) + token_at(slow) * arguments.x_stride + column_at(fast),
                            arguments.x_stride, arguments.m - token_at(slow), Config::k - column_at(fast));
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) pieces[i][fast][slow ^ fast] = patch.piece(i);
  ptx::sync_block();

  if (token_at(fast) >= arguments.m) return;
  T* to = static_cast<T*>(arguments.staged_x) + column_at(slow) * arguments.staged_stride + token_at(fast);
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    if (column_at(slow) + i < Config::k) {
      *reinterpret_cast<Words4*>(to + i * arguments.staged_stride) = pieces[i][slow][fast ^ slow];
    }
  }
}

}  // namespace kernels
