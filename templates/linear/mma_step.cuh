// One step of k on `mma`, from shared memory: what the decode and multistage kernels have in common.
#pragma once

#include "linear/epilogue.cuh"
#include "linear/x_tile.cuh"
#include "ptx/memory.cuh"

namespace kernels {

/// An atom's place in shared memory, whatever is in it.
template <int Bytes>
struct SharedAtom {
  static constexpr int pieces = Bytes / sizeof(Words4);

  Words4 data[pieces];

  /// Calls `visit(offset)` for each piece that a lane copies, with its constant distance from the lane's first.
  template <class Visit>
  static void for_each_piece(int lane, Visit visit) {
#pragma unroll
    for (int first = 0; first < pieces; first += warp_size) {
      if (first + warp_size <= pieces || lane < pieces - first) visit(first * int{sizeof(Words4)});
    }
  }

  /// Starts a warp's copy.
  void copy(const u8* from, int lane) {
    for_each_piece(lane, [&](int offset) {
      ptx::copy_async(&data[lane] + offset / sizeof(Words4), from + lane * sizeof(Words4) + offset, sizeof(Words4));
    });
  }
};

/// Where a warp's step lies in the whole weight, which only the scales of blocks need.
struct StepPlace {
  const u8* weights;
  int first_row;
  int step;
};

/// Adds a warp's products of `Strips` atoms with 2 · Count tokens of `x`, from `first_token` on.
template <class Weights, int Strips, int Count, class Tile>
void multiply_step(typename Weights::Accumulator (&accum)[Strips][Count], const SharedAtom<Weights::atom_bytes>* shared,
                   const Tile* x, int first_token, int lane, const StepPlace& place) {
  // The tensor cores' accumulators keep too few bits for fp8 and fp32, so like those that have a block's scale, they
  // start afresh for each k-block, and are then promoted.
  using Given = typename Weights::Scaling::Operand;
  constexpr bool is_promoted = Weights::Scaling::has_group_scales || is_same<Given, fp8> || is_same<Given, fp32>;
  typename Weights::Atom atoms[Strips];
  Vector<float, 2> scales[Strips];
#pragma unroll
  for (int i = 0; i < Strips; ++i) {
    atoms[i] = Weights::read(&shared[i], lane);
    if constexpr (is_promoted)
      scales[i] = Weights::block_scales(place.weights, place.first_row + 16 * i + lane_row(lane), place.step);
  }
#pragma unroll
  for (int k_block = 0; k_block < Weights::k_blocks; ++k_block) {
    typename Weights::Fragments fragments[Strips];
#pragma unroll
    for (int i = 0; i < Strips; ++i) fragments[i] = Weights::decode(atoms[i], k_block);
    const auto multiply = [&](int half, int token, auto accum_of) {
      const int own_half = k_block * Weights::x_halves + half;
      const Words4 tokens = x[own_half / 2].fragment(first_token + token, own_half % 2, lane);
#pragma unroll
      for (int i = 0; i < Strips; ++i) Weights::multiply(accum_of(i), fragments[i], half, tokens);
    };
    if constexpr (is_promoted) {
#pragma unroll
      for (int token = 0; token < 2 * Count; token += 8) {
        float parts[Strips][4] = {};
#pragma unroll
        for (int half = 0; half < Weights::x_halves; ++half) multiply(half, token, [&](int i) { return parts[i]; });
#pragma unroll
        for (int i = 0; i < Strips; ++i) add_scaled(&accum[i][token / 2], parts[i], scales[i]);
      }
    } else {
#pragma unroll
      for (int half = 0; half < Weights::x_halves; ++half) {
#pragma unroll
        for (int token = 0; token < 2 * Count; token += 8)
          multiply(half, token, [&](int i) { return &accum[i][token / 2]; });
      }
    }
  }
}

}  // namespace kernels
