// A producer and a mainloop for tiles that span several bands of blocks, one to a warpgroup.
//
// A band alone reads more of x from L2 than the tensor cores need time for. So the pipeline carries each step of x that
// any of the bands keeps, once, with the weights of those that do. The others pass it by.
//
//   step of x   0  1  2  3  4  5
//   band 0      #  .  #  .  .  #
//   band 1      #  .  .  #  .  #
//   stage       0     1  2     3
#pragma once

#include "linear/warpgroup/mainloop.cuh"

namespace kernels {

/// In a stage's `users`, beside a bit for each warpgroup.
constexpr u32 ends_tile = 1U << 31;

template <class Config>
class SkippingProducer {
  using Weights = typename Config::Weights;
  using WeightShare = AtomShare<Weights, 4, 1>;
  static constexpr int bands = Config::warpgroups;
  static constexpr int past_the_last = 0x7fffffff;
  static_assert(Config::slabs == 1 && Weights::x_tiles == 1 && TileScheduler<Config>::cluster == 1);

 public:
  SkippingProducer(const WarpgroupArguments& arguments, Stages<Config>& stages, StageBarriers<Config>& barriers)
      : arguments_(arguments), stages_(stages), barriers_(barriers) {}

  void run() {
    ptx::wait_for_previous_kernel();
    TileScheduler<Config>().for_each_tile(arguments_.call.m, [&](int row, int token) {
      const Share<Config::token_tile, 1> x(arguments_.x, static_cast<int>(arguments_.call.m), token, 0);
      row_ = row;
#pragma unroll
      for (int band = 0; band < bands; ++band) move_to(band, 0);
#pragma unroll 1
      for (bool is_last = false; !is_last; state_.advance()) is_last = fill_stage(x);
    });
  }

 private:
  void move_to(int band, int step) {
    steps_[band] = step;
    columns_[band] =
        step < Weights::steps ? Weights::x_column(arguments_.call.weights, row_ + 64 * band, step) : past_the_last;
  }

  /// Returns whether it is the tile's last.
  bool fill_stage(const Share<Config::token_tile, 1>& x) {
    const auto alone = [](int) { return 0; };
    ptx::Barrier* full = &barriers_.full[state_.stage];
    int column = columns_[0];
#pragma unroll
    for (int band = 1; band < bands; ++band) column = smaller(column, columns_[band]);

    barriers_.wait_until_empty(state_);
    x.load(stages_.x[state_.stage], column, full, alone);
    int bytes = x.arriving_rows * AtomLayout::x_tile_bytes;
    u32 users = ends_tile;
#pragma unroll
    for (int band = 0; band < bands; ++band) {
      if (columns_[band] == column) {
        const WeightShare weights(arguments_.weights, ceil_div(Config::n, AtomLayout::rows),
                                  row_ / AtomLayout::rows + 4 * band, 0);
        weights.load_step(stages_.atoms[state_.stage][4 * band], steps_[band], full, alone);
        bytes += weights.arriving_rows * Weights::atom_bytes;
        users |= 1 << band;
        move_to(band, steps_[band] + 1);
      }
      if (steps_[band] < Weights::steps) users &= ~ends_tile;
    }
    barriers_.users[state_.stage] = users;
    ptx::arrive_expecting(full, bytes);
    return users & ends_tile;
  }

  const WarpgroupArguments& arguments_;
  Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  PipelineState<Config::stages> state_;
  int row_ = 0;
  int steps_[bands];    ///< Of each band's own weights.
  int columns_[bands];  ///< Of x, that those steps meet.
};

/// Each product ends before the next begins, so that a stage is free as soon as can be. Another band fills the gap.
template <class Config>
class SkippingMainloop {
  using Weights = typename Config::Weights;

 public:
  using Accum = typename WarpgroupMainloop<Config>::Accum;

  SkippingMainloop(const Stages<Config>& stages, StageBarriers<Config>& barriers)
      : stages_(stages), barriers_(barriers) {}

  void run(Accum& accum, const u8* /*weights*/, int /*row*/) {
    const bool leads_warp = ptx::thread_index() % warp_size == 0;
    ptx::pin(accum[0]);
#pragma unroll 1
    for (u32 users = 0; !(users & ends_tile); state_.advance()) {
      ptx::wait(&barriers_.full[state_.stage], state_.parity);
      users = ptx::shuffle(leads_warp ? barriers_.users[state_.stage] : 0, 0);
      if (users >> band_ & 1) {
        typename Weights::Fragments unused;
        Weights::template start_products<false>(accum[0], stages_.atoms[state_.stage][4 * band_], {}, unused,
                                                stages_.x[state_.stage], 0);
        ptx::commit_products();
        ptx::wait_for_products<0>();
      }
      if (leads_warp) ptx::arrive(&barriers_.empty[state_.stage]);
    }
    ptx::pin(accum[0]);
  }

 private:
  const Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  const int band_ = ptx::shuffle(ptx::thread_index() / ptx::warpgroup_size, 0);
  PipelineState<Config::stages> state_;
};

}  // namespace kernels
