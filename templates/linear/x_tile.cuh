// 128 bytes of each token of x in shared memory, and the threads that copy them there with `cp.async`.
#pragma once

#include "linear/arguments.cuh"
#include "ptx/memory.cuh"

namespace kernels {

/// A token is eight pieces of 16 bytes, swizzled so that the same piece of eight tokens covers every bank.
template <int Tokens>
struct XTile {
  static constexpr int pieces = 8;

  Words4 data[Tokens][pieces];

  Words4* piece(int token, int index) { return &data[token][index ^ token % 8]; }

  /// The first or second half of tokens `first` to `first + 7`. A smaller tile repeats its tokens.
  Words4 fragment(int first, int half, int lane) const {
    const int row = lane % smaller(8, Tokens);
    return ptx::load_matrices(&data[first + row][(half * 4 + lane / 8) ^ row]);
  }
};

/// What a group of threads copies of x.
struct XShare {
  int first_row;  ///< Of the weights that it meets.
  i64 first_token;
  int tokens;  ///< Only these are copied. The others keep what was there, and are never stored.
  int first_step;
  int step_stride;
  int thread;
};

/// One thread's part in copying x into XTiles, for a group of `Threads`. bands/band_x.cuh has the other kinds.
template <class Weights, int Tokens, int Threads>
class XCopier {
  using Operand = typename Weights::Operand;
  static constexpr int k = Weights::x_columns;
  static constexpr int pieces = XTile<Tokens>::pieces;
  static constexpr int piece_columns = sizeof(Words4) / sizeof(Operand);
  static constexpr int tokens_at_once = Threads / pieces;

 public:
  using Tile = XTile<Tokens>;

  XCopier(const LinearArguments& arguments, const XShare& share)
      : token_(share.thread / pieces),
        piece_(share.thread % pieces),
        tokens_(share.tokens),
        column_(share.first_step * Weights::columns + piece_ * piece_columns),
        stride_(arguments.x_stride),
        from_(static_cast<const Operand*>(arguments.x) + (share.first_token + token_) * stride_ + column_) {}

  /// It comes before the first copy, and may read the weights.
  void start() {}

  /// Starts to copy the step that lies `ahead` of the first, with zeros past column k. Rows of x are whole pieces:
  /// those that are not have been staged.
  void copy(Tile* tiles, int ahead) const {
#pragma unroll
    for (int tile = 0; tile < Weights::x_tiles; ++tile) {
      const int offset = ahead * Weights::columns + tile * pieces * piece_columns;
      const int bytes = k % Weights::columns == 0 || column_ + offset < k ? sizeof(Words4) : 0;
      const Operand* from = bytes > 0 ? from_ + offset : from_ - column_;
#pragma unroll
      for (int first = 0; first < Tokens; first += tokens_at_once) {
        const int token = first + token_;
        if (token < tokens_) ptx::copy_async(tiles[tile].piece(token, piece_), from + first * stride_, bytes);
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
