// Reads atoms whose values are operands already: 16-bit weights, and 8-bit ones that meet 8-bit activations.
#pragma once

#include "linear/atoms/atom_products.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

template <class Scaling, AtomLayout Layout>
struct AtomWeights : AtomProducts<Scaling, Layout> {
  using Base = AtomProducts<Scaling, Layout>;
  using Base::layout;
  using typename Base::Fragments;
  using typename Base::Operand;

  // For mma, which takes its weights from registers.

  using Atom = Fragments;

  static Atom read(const void* shared, int lane) {
    const u8* own_row = static_cast<const u8*>(shared) + lane % 8 * sizeof(Words4);
    const auto positions = Base::read_positions(shared, lane);
    Atom atom{.positions = {positions.at[0], positions.at[Base::positions_word(0, 1)]}};
#pragma unroll
    for (int i = 0; i < Base::tile_fragments; ++i) {
      atom.values[i] =
          ptx::load_matrices(reinterpret_cast<const Words4*>(own_row + layout().matrix_offset(i, lane / 8)));
    }
    return atom;
  }

  static const Fragments& decode(const Atom& atom, int /*tile*/) { return atom; }

  // For wgmma, which reads the values of a slab, four atoms one after another, where they lie in shared memory.

  /// What a lane must hold of its warp's atom while the product runs.
  using Fetched = typename Base::Positions;

  /// In a descriptor of weights, from one fragment to the next.
  static constexpr int weights_step = Layout.matrix_offset(1, 0) / 16;

  static Fetched fetch(const void* shared, int lane) { return Base::read_positions(shared, lane); }

  static void expand(const Fetched& /*positions*/, int /*k_block*/, Fragments& /*expanded*/) {}

  template <bool Fresh, int Count>
  static void start_products(typename Base::Sum (&sums)[Count], const void* slab, const Fetched& positions,
                             Fragments& /*expanded*/, const void* x_tile, int /*k_block*/) {
    const u64 weights = ptx::describe_weights(slab, layout().half_bytes());
    const u64 x = ptx::describe_x(x_tile);
    ptx::begin_products();
    if constexpr (Layout.sparse) {
      ptx::wgmma_sparse<Operand, 0, Fresh>(sums, weights, x, positions.at[0]);
      ptx::wgmma_sparse<Operand, Base::second_selector>(sums, weights + weights_step, x + Base::x_step,
                                                        positions.at[Base::positions_word(0, 1)]);
    } else {
      ptx::wgmma<Operand, Fresh>(sums, weights, x);
#pragma unroll
      for (int i = 1; i < Base::tile_fragments; ++i) {
        ptx::wgmma<Operand>(sums, weights + i * weights_step, x + i * Base::x_step);
      }
    }
  }

  // For any kernel.

  static float weight(const u8* weights, int row, int column) {
    const typename Base::Place place(weights, row, column);
    if (place.bit < 0) return 0;
    return ptx::to_float(place.template at<Operand>(place.bit / 8)) * Base::block_scale(weights, row, column);
  }
};

}  // namespace kernels
