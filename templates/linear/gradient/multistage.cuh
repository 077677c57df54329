// The input's gradient on `mma`, from sm_80 on.
//
// A block owns `column_tile` columns of dx by `token_tile` tokens, and a warp 32 of those columns. All threads copy
// 64 columns of dy into each stage, and copy or scatter the weights that they meet, `stages - 1` steps ahead of the
// products.
#pragma once

#include "linear/gradient/warp_tile.cuh"
#include "linear/mma_step.cuh"
#include "linear/rasterisation.cuh"
#include "ptx/mma.cuh"

namespace kernels {

template <class Config>
class MultistageGradient {
  using T = typename Config::Value;
  using Order = Rasterisation<Config::k, Config::column_tile, Config::token_tile>;
  using Atoms = StepAtoms<Config>;
  using DyTile = XTile<Config::token_tile>;

  struct Stage {
    DyTile dy;
    Atoms atoms;
  };
  using Ring = Stage[Config::stages];
  static_assert(sizeof(Ring) <= Config::shared_bytes && Config::column_tile == Config::threads);

 public:
  explicit MultistageGradient(const GradientArguments& call) : call_(call) {}

  void run() {
    constexpr int lead = Config::stages - 1;
#pragma unroll 1
    for (int step = 0; step < lead; ++step) copy(step);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      ptx::wait_for_copies<lead - 1>();
      ptx::sync_block();  // This step is in, and no warp still reads the stage that is filled next.
      copy(step + lead);
      multiply(step, 0);
      multiply(step, 1);
    }
    tile_.store(corner_.token);
  }

 private:
  static Stage& stage(u32 step) { return ptx::shared_memory<Ring>()[step % Config::stages]; }

  void copy(int step) const {
    if (step < steps_) {
      if constexpr (!Config::scatters) copy_atoms(step);
      copy_dy(step);
      if constexpr (Config::scatters) stage(step).atoms.scatter(call_, step, corner_.row);
    }
    ptx::commit_copies();
  }

  /// Those past the weight's ends repeat the last. They meet zeros, or are never stored.
  void copy_atoms(int step) const {
    using Weights = typename Config::Weights;
    const int last_strip = (call_.end_row - 1) / AtomLayout::rows;
#pragma unroll
    for (int first = 0; first < Atoms::across * Atoms::strips; first += Config::threads / warp_size) {
      const int across = (first + thread_ / warp_size) / Atoms::strips;
      const int down = (first + thread_ / warp_size) % Atoms::strips;
      const int strip = smaller(call_.first_row / AtomLayout::rows + step * Atoms::strips + down, last_strip);
      const int atom = smaller(corner_.row / Weights::columns + across, Weights::steps - 1);
      reinterpret_cast<SharedAtom<Weights::atom_bytes>*>(stage(step).atoms.atom(across, down))
          ->copy(call_.weights + Weights::atom_offset(strip, atom), thread_ % warp_size);
    }
  }

  void copy_dy(int step) const {
    const int piece = thread_ % DyTile::pieces;
    const int column = step * gradient_step + piece * static_cast<int>(sizeof(Words4) / sizeof(T));
    const bool is_inside = column < call_.dy_columns;
    const T* from = static_cast<const T*>(call_.dy) + corner_.token * call_.dy_stride + (is_inside ? column : 0);
#pragma unroll 1
    for (int token = thread_ / DyTile::pieces; token < tokens_; token += Config::threads / DyTile::pieces) {
      ptx::copy_async(stage(step).dy.piece(token, piece), from + token * call_.dy_stride, is_inside ? 16 : 0);
    }
  }

  /// One load of dy serves two slices.
  void multiply(int step, int half) {
    const TransposedSlice weights[] = {tile_.weights(stage(step).atoms, step, 2 * half),
                                       tile_.weights(stage(step).atoms, step, 2 * half + 1)};
#pragma unroll
    for (int token = 0; token < Config::token_tile; token += 8) {
      const Words4 dy = stage(step).dy.fragment(token, half, thread_ % warp_size);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma<T>(&tile_.accum[i % 2][token / 2], weights[i / 2].fragments[i % 2], dy.at[i & 2], dy.at[i | 1]);
      }
    }
  }

  const GradientArguments& call_;
  const int thread_ = ptx::thread_index();
  const int steps_ = ceil_div(call_.dy_columns, gradient_step);
  const typename Order::Corner corner_ = Order(call_.m)[ptx::block_index()];
  const int tokens_ = static_cast<int>(smaller<i64>(Config::token_tile, call_.m - corner_.token));
  GradientWarpTile<Config> tile_{call_, corner_.row};
};

template <class Config>
void multistage_gradient(const GradientArguments& arguments) {
  ptx::wait_for_previous_kernel();
  MultistageGradient<Config>(arguments).run();
}

}  // namespace kernels
