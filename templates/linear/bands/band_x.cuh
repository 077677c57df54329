// Gathers the columns of x that a band keeps into shared memory.
//
// Grains that are whole pieces of 16 bytes come from x as it is. For narrower ones x has been transposed, so that a
// column is a row of pieces. Either way a step's entries are loaded while the step before it is multiplied.
#pragma once

#include "linear/bands/band_weights.cuh"
#include "linear/x_tile.cuh"
#include "ptx/memory.cuh"
#include "ptx/pairs.cuh"

namespace kernels {

/// A step's columns of transposed x in shared memory.
///
/// Pieces are swizzled so that the same piece of eight columns covers every bank. Every column has its first eight
/// pieces before any has more, as `wgmma_transposed` wants.
///
/// The transposing load moves 16 bits at a time. So with 8-bit operands a piece holds tokens 0, 8, 1, 9 and so on, and
/// of every four columns the first two lie in one matrix and the last two in the next.
template <class Operand, int Tokens>
struct TransposedXTile {
  static constexpr int columns = 128 / sizeof(Operand);
  static constexpr int piece_tokens = sizeof(Words4) / sizeof(Operand);
  static constexpr int pieces = ceil_div(Tokens, piece_tokens);

  Words4 data[columns * pieces];

  static constexpr int place(int row, int piece) {
    constexpr int width = smaller(pieces, 8);
    return (piece / width * columns + row) * width + (piece % width ^ row * width / 8 % width);
  }

  Words4* piece(int column, int index) {
    const int row =
        sizeof(Operand) == 2 ? column : column / 16 * 16 + column % 4 / 2 * 8 + column % 16 / 4 * 2 + column % 2;
    return &data[place(row, index)];
  }

  /// As XTile's.
  Words4 fragment(int first, int half, int lane) const {
    const auto load = [&](int row) {
      return ptx::load_transposed_matrices(&data[place(row + lane, first / piece_tokens)]);
    };
    if constexpr (sizeof(Operand) == 2) return load(32 * half);
    const Words4 low = load(64 * half);
    const Words4 high = load(64 * half + 32);
    const u32 selector = first % 16 == 0 ? 0x6420 : 0x7531;
    return {ptx::permute_bytes(low.at[0], low.at[1], selector), ptx::permute_bytes(low.at[2], low.at[3], selector),
            ptx::permute_bytes(high.at[0], high.at[1], selector), ptx::permute_bytes(high.at[2], high.at[3], selector)};
  }
};

/// `Count` adjacent entries of each step that a thread copies.
template <class Weights, int Count>
class NextEntries {
 public:
  NextEntries(const u8* weights, const XShare& share, int first_entry)
      : own_(Weights::entries(weights, share.first_row) + first_entry),
        first_step_(share.first_step),
        stride_(share.step_stride) {}

  int operator[](int i) const { return columns_[i]; }
  void start() { load(first_step_); }
  void move_past(int ahead) { load(first_step_ + ahead + stride_); }

 private:
  void load(int step) {
    const int* from = own_ + smaller(step, Weights::steps - 1) * Weights::step_entries;
    if constexpr (Count % 4 == 0) {
#pragma unroll
      for (int i = 0; i < Count; i += 4) {
        const Words4 four = ptx::read_index(reinterpret_cast<const Words4*>(from + i));
#pragma unroll
        for (int j = 0; j < 4; ++j) columns_[i + j] = four.at[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i) columns_[i] = ptx::read_index(from + i);
    }
  }

  const int* own_;
  int first_step_;
  int stride_;
  int columns_[Count];
};

/// From the rows of x, a piece at a time.
template <class Weights, int Tokens, int Threads>
requires(Weights::entry_columns > 1) class XCopier<Weights, Tokens, Threads> {
  using Operand = typename Weights::Operand;
  static constexpr int pieces = XTile<Tokens>::pieces;

 public:
  using Tile = XTile<Tokens>;

  XCopier(const LinearArguments& arguments, const XShare& share)
      : token_(share.thread / pieces),
        piece_(share.thread % pieces),
        tokens_(share.tokens),
        stride_(arguments.x_stride),
        from_(static_cast<const Operand*>(arguments.x) + (share.first_token + token_) * stride_),
        columns_(arguments.weights, share, piece_) {}

  void start() { columns_.start(); }

  void copy(Tile* tile, int ahead) {
    const bool exists = columns_[0] < Weights::x_columns;
    const Operand* from = from_ + (exists ? columns_[0] : 0);
#pragma unroll
    for (int first = 0; first < Tokens; first += Threads / pieces) {
      const int token = first + token_;
      if (token < tokens_) ptx::copy_async(tile->piece(token, piece_), from + first * stride_, exists ? 16 : 0);
    }
    columns_.move_past(ahead);
  }

 private:
  int token_;
  int piece_;
  int tokens_;
  i64 stride_;
  const Operand* from_;
  NextEntries<Weights, 1> columns_;
};

/// From transposed x. Up to eight lanes share a column.
template <class Weights, int Tokens, int Threads>
requires(Weights::entry_columns == 1) class XCopier<Weights, Tokens, Threads> {
  using Operand = typename Weights::Operand;

 public:
  using Tile = TransposedXTile<Operand, Tokens>;

  /// A tile of tokens starts at a piece.
  XCopier(const LinearArguments& arguments, const XShare& share)
      : column_(share.thread / lanes * count),
        piece_(share.thread % lanes),
        pieces_(ceil_div(share.tokens, Tile::piece_tokens)),
        stride_(arguments.x_stride),
        from_(static_cast<const Operand*>(arguments.x) + share.first_token + piece_ * Tile::piece_tokens),
        columns_(arguments.weights, share, smaller(column_, Tile::columns - count)) {}

  void start() { columns_.start(); }

  void copy(Tile* tile, int ahead) {
    if (Threads / lanes > Tile::columns && column_ >= Tile::columns) return;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const bool exists = columns_[i] < Weights::x_columns;
      const Operand* from = from_ + (exists ? columns_[i] : 0) * stride_;
#pragma unroll
      for (int first = 0; first < Tile::pieces; first += lanes) {
        if (first + piece_ < pieces_) {
          ptx::copy_async(tile->piece(column_ + i, first + piece_), from + first * Tile::piece_tokens, exists ? 16 : 0);
        }
      }
    }
    columns_.move_past(ahead);
  }

 private:
  static constexpr int lanes = smaller(Tile::pieces, 8);
  static constexpr int count = ceil_div(Tile::columns * lanes, Threads);

  int column_;
  int piece_;
  int pieces_;
  i64 stride_;
  const Operand* from_;
  NextEntries<Weights, count> columns_;
};

}  // namespace kernels
