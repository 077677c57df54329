// The mainloop for sums that cannot stay in the tensor cores: wgmma truncates them, too coarsely for fp8 and for fp32,
// and knows no scales of blocks.
//
// A run of `run_blocks` k-blocks of one slab goes into a partial accumulator, which is then promoted: added to the
// slab's totals on the CUDA cores. The slabs share that accumulator, so two slabs need the registers of three, not
// four. The warpgroups play ping-pong, so that one has the tensor cores while another promotes.
//
//   warpgroup 0   | slab 0 |+       | slab 1 |+       | slab 0 |+
//   warpgroup 1            | slab 0 |+       | slab 1 |+
//
// All that a warpgroup does between the end of one run and the start of the next shows in the time. So it fetches a
// run's weights before that, and releases stages after it.
#pragma once

#include "linear/epilogue.cuh"
#include "linear/warpgroup/pipeline.cuh"

namespace kernels {

/// The order in which a block's warpgroups start their products.
template <class Config>
class PingPong {
  static constexpr bool has_players = Config::warpgroups > 1 && Config::turns == 1;

 public:
  explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == Config::warpgroups - 1) pass();
  }

  void wait() const {
    if constexpr (has_players) ptx::sync_warps(barrier_of(warpgroup_), 2 * ptx::warpgroup_size);
  }

  void pass() const {
    if constexpr (has_players)
      ptx::arrive_at_warps(barrier_of((warpgroup_ + 1) % Config::warpgroups), 2 * ptx::warpgroup_size);
  }

 private:
  /// The lower barriers are the box writers'.
  static int barrier_of(int warpgroup) { return 1 + Config::warpgroups + warpgroup; }

  int warpgroup_;
};

template <class Config>
class PromotingMainloop {
  using Weights = typename Config::Weights;
  using Scheduler = TileScheduler<Config>;
  using Cursor = PipelineState<Config::stages, Config::turns>;
  static constexpr int slabs = Config::slabs;
  static constexpr int run_blocks = Config::run_blocks;
  static constexpr int step_blocks = Weights::k_blocks;
  static constexpr int k_blocks = Scheduler::steps / Config::turns * step_blocks;

  /// Whole steps, and an even number of runs, since those take turns at two buffers.
  static constexpr int period = larger(2 / slabs * run_blocks, step_blocks);
  static_assert(period % run_blocks == 0 && period % step_blocks == 0);
  static_assert(Config::stages / Config::turns >= 2 * ceil_div(run_blocks, step_blocks), "two runs hold their stages");

 public:
  using Accum = float[slabs][Config::token_tile / 2];

  PromotingMainloop(const Stages<Config>& stages, StageBarriers<Config>& barriers)
      : stages_(stages), barriers_(barriers) {}

  /// Adds the products of the tile that starts at `row` to `accum`.
  void run(Accum& accum, const u8* weights, int row) {
    Tile tile{accum, weights, row + lane_row(lane_)};
    tile.next_scales = scales_of(tile, 0, 0);
    ptx::pin(tile.part);
#pragma unroll 1
    for (int first = 0; first + period <= k_blocks; first += period) multiply<period>(tile, first);
    if constexpr (k_blocks % period > 0) {
      ptx::wait_for_products<0>();  // As in warpgroup/mainloop.cuh.
      multiply<k_blocks % period>(tile, k_blocks / period * period);
    }
    ptx::wait_for_products<0>();
    release<(k_blocks - 1) % run_blocks + 1>();
    promote(tile, slabs - 1);
  }

 private:
  /// A run is promoted just before the next one starts, so the first promotes zeros.
  struct Tile {
    Accum& accum;
    const u8* weights;
    int own_row;
    float part[Config::token_tile / 2] = {};
    Vector<float, 2> scales = {1, 1};
    Vector<float, 2> next_scales;  ///< They come from L2, which takes longer than a run.
  };

  /// Its k-blocks are counted from the period's first. Each field is a constant once the loops are unrolled.
  struct Run {
    int slab;
    int offset;
    int length;
    int buffer;

    int k_block(int i) const { return (offset + i) % step_blocks; }

    template <class Visit>
    void for_each(Visit visit) const {
#pragma unroll
      for (int i = 0; i < run_blocks; ++i) {
        if (i < length) visit(i);
      }
    }
  };

  template <int Count>
  void multiply(Tile& tile, int first) {
#pragma unroll
    for (int i = 0; i < ceil_div(Count, run_blocks) * slabs; ++i) {
      const int offset = i / slabs * run_blocks;
      multiply_run(tile, first, {i % slabs, offset, smaller(run_blocks, Count - offset), i % 2});
    }
  }

  void multiply_run(Tile& tile, int first, const Run run) {
    auto& fetched = fetched_[run.buffer];
    auto& expanded = expanded_[Config::expands_early ? run.buffer : 0];
    const auto expand = [&](int i) { Weights::expand(fetched[i], run.k_block(i), expanded[i]); };
    int stages[run_blocks];
    Cursor cursor = state_;
    run.for_each([&](int i) {
      if (run.slab == 0 && run.k_block(i) == 0) ptx::wait(&barriers_.full[cursor.stage], cursor.parity);
      stages[i] = cursor.stage;
      fetched[i] = Weights::fetch(stages_.atoms[cursor.stage][Scheduler::strip(run.slab)], lane_);
      if (run.k_block(i) == step_blocks - 1) cursor.advance();
    });
    if (run.slab == slabs - 1) state_ = cursor;

    if constexpr (Config::expands_early) run.for_each(expand);
    ptx::wait_for_products<0>();
    if constexpr (!Config::expands_early) run.for_each(expand);
    promote(tile, (run.slab + slabs - 1) % slabs);

    order_.wait();
    run.for_each([&](int i) {
      const void* slab = stages_.atoms[stages[i]][first_strip_ + 4 * run.slab];
      const void* x = stages_.x[stages[i]];
      if (i == 0) Weights::template start_products<true>(tile.part, slab, fetched[i], expanded[i], x, run.k_block(i));
      if (i > 0) Weights::template start_products<false>(tile.part, slab, fetched[i], expanded[i], x, run.k_block(i));
    });
    ptx::commit_products();
    order_.pass();

    if (run.slab == 0 && run.k_block(0) == 0 && first + run.offset > 0) release<run_blocks>();
    tile.scales = tile.next_scales;
    tile.next_scales =
        scales_of(tile, (run.slab + 1) % slabs, first + run.offset + (run.slab + 1) / slabs * run_blocks);
  }

  /// The k-block may be past the last.
  Vector<float, 2> scales_of(const Tile& tile, int slab, int k_block) const {
    return Weights::block_scales(tile.weights, tile.own_row + Scheduler::strip(slab) * AtomLayout::rows,
                                 first_step_ + smaller(k_block, k_blocks - 1) / step_blocks);
  }

  static void promote(Tile& tile, int slab) {
    ptx::pin(tile.part);
    add_scaled(tile.accum[slab], tile.part, tile.scales);
    ptx::pin(tile.accum[slab]);
  }

  /// The stages of a run that has ended a step.
  template <int Length>
  void release() {
#pragma unroll
    for (int i = 0; i < ceil_div(Length, step_blocks); ++i) releaser_.release();
  }

  const Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  const int lane_ = ptx::thread_index() % warp_size;
  /// The shuffle shows the compiler that lanes agree.
  const int first_strip_ = ptx::shuffle(Scheduler::strip(0), 0) / 4 * 4;
  const int first_step_ = Scheduler().step_of_k(0);
  const PingPong<Config> order_{first_strip_ / (4 * slabs)};
  StageReleaser<Config> releaser_{barriers_};
  Cursor state_{Scheduler::turn()};
  typename Weights::Fetched fetched_[2][run_blocks];
  typename Weights::Fragments expanded_[2][run_blocks];
};

}  // namespace kernels
