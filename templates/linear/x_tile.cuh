// 128 bytes of each token of x in shared memory, for `mma`.
#pragma once

#include "linear/arguments.cuh"
#include "ptx/memory.cuh"

namespace kernels {

/// A token is eight pieces of 16 bytes, swizzled so that the same piece of eight tokens covers every bank.
template <int Tokens>
struct XTile {
  static constexpr int pieces = 8;

  Words4 data[Tokens][pieces];

  /// The first or second half of tokens `first` to `first + 7`. A smaller tile repeats its tokens.
  Words4 fragment(int first, int half, int lane) const {
    const int row = lane % smaller(8, Tokens);
    return ptx::load_matrices(&data[first + row][(half * 4 + lane / 8) ^ row]);
  }
};

/// One thread's share of copying x into XTiles, for a group of `Threads` that starts at step `first_step`.
template <class Weights, int Tokens, int Threads>
class XCopier {
  using Operand = typename Weights::Operand;
  static constexpr int k = Weights::layout().k;
  static constexpr int pieces = XTile<Tokens>::pieces;
  static constexpr int piece_columns = sizeof(Words4) / sizeof(Operand);
  static constexpr int tokens_at_once = Threads / pieces;

 public:
  /// Only the first `tokens` are copied. The others keep what was there, and their sums are never stored.
  XCopier(const LinearArguments& arguments, i64 first_token, int tokens, int first_step, int thread)
      : token_(thread / pieces),
        piece_(thread % pieces),
        tokens_(tokens),
        column_(first_step * Weights::columns + piece_ * piece_columns),
        stride_(arguments.x_stride),
        from_(static_cast<const Operand*>(arguments.x) + (first_token + token_) * stride_ + column_) {}

  /// Starts to copy the step that lies `ahead` of the first, with zeros past column k. Rows of x are whole
  /// pieces: those that are not have been staged.
  void copy(XTile<Tokens>* tiles, int ahead) const {
#pragma unroll
    for (int tile = 0; tile < Weights::x_tiles; ++tile) {
      const int offset = ahead * Weights::columns + tile * pieces * piece_columns;
      const int bytes = k % Weights::columns == 0 || column_ + offset < k ? sizeof(Words4) : 0;
      const Operand* from = bytes > 0 ? from_ + offset : from_ - column_;
#pragma unroll
      for (int first = 0; first < Tokens; first += tokens_at_once) {
        const int token = first + token_;
        if (token < tokens_)
          ptx::copy_async(&tiles[tile].data[token][piece_ ^ token % 8], from + first * stride_, bytes);
      }
    }
  }

 private:
  int token_;
  int piece_;
  int tokens_;
  int column_;
  i64 stride_;
  const Operand* from_;
};

}  // namespace kernels
