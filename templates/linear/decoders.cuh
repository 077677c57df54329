// What a mainloop may ask of a layout's decoder, which is `Config::Weights`. These concepts are accesses of
// layouts/layout.hpp, and every kernel asserts the one that its family asked for.
#pragma once

#include "base.cuh"

namespace kernels {

/// One weight at a time, less its row's scale. Every layout has such a decoder.
template <class Weights>
concept ScalarWeights = requires(const u8* weights, int row, int column) {
  typename Weights::Operand;
  typename Weights::Accumulator;
  Weights::Scaling::row_scale(weights, row);
  Weights::weight(weights, row, column);
  Weights::prefetch_tables(weights, 0);
};

/// A row's kept values and their positions, for the CUDA cores: linear/records/record_weights.cuh.
template <class Weights>
concept GatherWeights = ScalarWeights<Weights> && requires(const u8* weights, int row, int column, float code) {
  Weights::layout().chunk_offset(0, 0);
  Weights::stream(weights, 0);
  Weights::operand(weights, row, column, code);
};

/// Atoms of 16 rows that become fragments for the tensor cores: linear/tile_products.cuh.
template <class Weights>
concept TensorWeights = requires(const void* shared, int lane, int k_block) {
  Weights::atom_bytes + Weights::steps + Weights::k_blocks + Weights::x_tiles;
  Weights::decode(Weights::read(shared, lane), k_block);
  Weights::fetch(shared, lane);
};

/// Such atoms lie at `atom_offset(strip, step)`, unless they differ in length and a table finds them. `atom_bytes` is
/// then the room for one: linear/ragged_atoms.cuh.
template <class Weights>
concept RaggedWeights = requires(const u8* weights) {
  Weights::table_entry(weights, 0, 0);
};

}  // namespace kernels
