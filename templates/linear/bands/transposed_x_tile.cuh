// A step's columns of transposed x in shared memory.
//
// Pieces are swizzled so that the same piece of eight columns covers every bank. Every column has its first eight
// pieces before any has more, as `wgmma_transposed` wants.
//
// The transposing load moves 16 bits at a time. So with 8-bit operands a piece holds tokens 0, 8, 1, 9 and so on, and
// of every four columns the first two lie in one matrix and the last two in the next.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/pairs.cuh"

namespace kernels {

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

}  // namespace kernels
