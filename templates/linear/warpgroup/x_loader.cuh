// Fills a stage with one tile's x. That takes `threads` of the producer, and `arrivals` arrive at the stage's barrier.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/warpgroup/schedule.cuh"
#include "linear/warpgroup/shares.cuh"
#include "linear/x_tile.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

template <class Config>
using StageX = u8[Config::Weights::x_tiles][Config::token_tile][AtomLayout::x_tile_bytes];

/// Adjacent columns come in boxes, from the copy engine.
template <class Config>
class XLoader {
  using Weights = typename Config::Weights;

 public:
  static constexpr int threads = 1;
  static constexpr int arrivals = 0;

  XLoader(const WarpgroupArguments& arguments, const TileSchedule<Config>& schedule, int row, int token)
      : weights_(arguments.call.weights),
        schedule_(schedule),
        row_(row),
        share_(arguments.x, static_cast<int>(arguments.call.m), token, schedule.row_peer),
        column_(column_of(0)) {
    ptx::prefetch(*share_.map);
  }

  int counted_bytes() const { return share_.arriving_rows * Weights::x_tiles * AtomLayout::x_tile_bytes; }

  void load(StageX<Config>& to, int step, ptx::Barrier* full) {
#pragma unroll
    for (int tile = 0; tile < Weights::x_tiles; ++tile) {
      share_.load(to[tile][share_.first], column_ + tile * (Weights::columns / Weights::x_tiles), full,
                  [&](int peer) { return schedule_.rank_of_row_peer(peer); });
    }
    if (step + 1 < TileSchedule<Config>::steps) column_ = column_of(step + 1);
  }

 private:
  int column_of(int step) const { return Weights::x_column(weights_, row_, schedule_.step_of_k(step)); }

  const u8* weights_;
  const TileSchedule<Config>& schedule_;
  int row_;
  Share<Config::token_tile, Config::row_peers> share_;
  int column_;  ///< Of the next step.
};

/// Those that a band keeps are gathered by a whole warpgroup.
template <class Config>
requires Config::Weights::gathers_x class XLoader<Config> {
 public:
  static constexpr int threads = ptx::warpgroup_size;
  static constexpr int arrivals = threads;

  XLoader(const WarpgroupArguments& arguments, const TileSchedule<Config>& schedule, int row, int token)
      : copier_(arguments.call, {row, token, smaller(Config::token_tile, static_cast<int>(arguments.call.m) - token),
                                 schedule.step_of_k(0), 1, ptx::thread_index() % threads}) {
    copier_.start();
  }

  int counted_bytes() const { return 0; }

  void load(StageX<Config>& to, int step, ptx::Barrier* full) {
    copier_.copy(reinterpret_cast<typename Copier::Tile*>(to), step);
    ptx::arrive_after_copies(full);
  }

 private:
  using Copier = XCopier<typename Config::Weights, Config::token_tile, threads>;
  Copier copier_;
};

}  // namespace kernels
