// What the tensor-core families know of a weight, whatever its layout.
#pragma once

#include <optional>

#include "generator/linear/linear_problem.hpp"
#include "layouts/atoms.cuh"

namespace nmgen {

/// One step of k: an atom for each strip of 16 rows, and a few tiles of x, each 128 bytes of every token.
struct TensorStep {
  static constexpr int rows = kernels::AtomLayout::rows;
  static constexpr int x_tile_bytes = kernels::AtomLayout::x_tile_bytes;

  int steps;
  int columns;  ///< Of the weight.
  int atom_bytes;
  int x_tiles;
  int k_blocks;  ///< Each is decoded and multiplied at once.
  int operand_bytes;
  int64_t x_columns;  ///< In all the steps' x, as it is staged.
  int products;       ///< Instructions for each atom.

  int band_rows = 0;       ///< If not zero, only this many rows meet the same x.
  bool gathers_x = false;  ///< A step's columns of x are not adjacent.
  int piece_tokens = 1;    ///< x is copied in multiples of this.

  // What an atom asks of a warp.
  int atom_registers = 0;
  int expanded_registers = 0;  ///< For one k-block. Zero if the values are operands as they lie.
  double expansion_instructions = 0;
  double expansion_loads = 0;  ///< Cycles of shared memory.

  bool is_expanded() const { return expanded_registers > 0; }
  int x_bytes(int tokens) const { return static_cast<int>(round_up(tokens, piece_tokens)) * x_tiles * x_tile_bytes; }
  bool shares_x(int tile_rows) const { return band_rows % tile_rows == 0; }
};

/// Nothing if the problem cannot run on the tensor cores.
std::optional<TensorStep> tensor_step(const LinearProblem& problem);

/// Hopper only emulates `mma` on fp8, in dozens of instructions, which pays for no more than one group of tokens.
bool suits_mma(const LinearProblem& problem, const Target& target);

}  // namespace nmgen
