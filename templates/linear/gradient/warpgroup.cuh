// The input's gradient on Hopper, with the scheduler and the barriers of linear/warpgroup.cuh.
//
// A block owns tiles of 256 columns of dx by `token_tile` tokens, one after another, and each of its eight consumer
// warps 32 of those columns. A stage is 64 columns of dy, and the atoms that they meet. A warp transposes its next
// slice of those while the last is multiplied.
//
// Where weights are scattered, two warpgroups of producers take turns at the steps, which hides their loads. To halve
// their work for each product, a tile is 128 columns, and the two warpgroups of consumers divide its tokens.
#pragma once

#include "linear/gradient/warp_tile.cuh"
#include "linear/warpgroup/pipeline.cuh"
#include "ptx/wgmma_registers.cuh"

namespace kernels {

template <class Config>
class WarpgroupGradient {
  /// To the forward kernel's pieces, this is a product of dy with k rows of Wᵀ.
  struct Product : Config {
    static constexpr int n = Config::k, row_tile = Config::column_tile;
    static constexpr int warpgroups = 2, slabs = 2, split = 1, turns = 1, skips = 0;
    struct Weights {
      static constexpr int steps = 1;
    };
  };
  using Scheduler = TileScheduler<Product>;
  using Atoms = StepAtoms<Config>;
  using Tile = GradientWarpTile<Config>;
  static constexpr int consumer_threads = Scheduler::turn_threads;

  struct Shared {
    u8 dy[Config::stages][Config::token_tile][AtomLayout::x_tile_bytes];
    Atoms atoms[Config::stages];
    StageBarriers<Product> barriers;
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes && Config::stages >= 2);
  static_assert(Config::column_tile * Config::token_tile == consumer_threads * Config::warp_tokens);

 public:
  explicit WarpgroupGradient(const WarpgroupGradientArguments& arguments) : arguments_(arguments) {}

  void run() const {
    if (ptx::thread_index() < Config::stages) {
      shared().barriers.initialize(ptx::thread_index(), 1 + (Config::scatters ? Tile::slices : 0));
      ptx::publish_barriers();
    }
    ptx::sync_block();
    if constexpr (Scheduler::partners > 1) {
      ptx::arrive_at_cluster();
      ptx::wait_for_cluster();
    }
    ptx::wait_for_previous_kernel();
    if (ptx::thread_index() >= consumer_threads) {
      ptx::lower_registers<Config::scatters ? 80 : 24>();
      if (Config::scatters || ptx::thread_index() == consumer_threads) produce();
    } else {
      ptx::raise_registers<Config::scatters ? 176 : 240>();
      consume();
    }
  }

 private:
  static Shared& shared() { return ptx::shared_memory<Shared>(); }
  int steps() const { return ceil_div(arguments_.call.dy_columns, gradient_step); }

  void produce() const {
    const Scheduler scheduler;
    PipelineState<Config::stages> state;
    bool has_turn = ptx::thread_index() < consumer_threads + ptx::warpgroup_size;
    scheduler.for_each_tile(arguments_.call.m, [&](int column, int token) {
      const Share<Config::token_tile, Config::row_peers> dy(arguments_.dy, static_cast<int>(arguments_.call.m), token,
                                                            scheduler.row_peer);
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, state.advance(), has_turn = !has_turn) {
        if (Config::scatters && !has_turn) continue;
        ptx::Barrier* full = &shared().barriers.full[state.stage];
        shared().barriers.wait_until_empty(state);
        if (!Config::scatters || ptx::thread_index() % ptx::warpgroup_size == 0) {
          ptx::arrive_expecting(full,
                                (Config::scatters ? 0 : Atoms::bytes) + dy.arriving_rows * AtomLayout::x_tile_bytes);
          if constexpr (!Config::scatters) load_atoms(shared().atoms[state.stage], column, step, scheduler, full);
          dy.load(shared().dy[state.stage][dy.first], step * gradient_step, full,
                  [&](int peer) { return scheduler.rank_of_row_peer(peer); });
        }
        if constexpr (Config::scatters) {
          shared().atoms[state.stage].scatter(arguments_.call, step, column);
          ptx::sync_warp();
          if (ptx::thread_index() % warp_size == 0) ptx::arrive(full);
        }
      }
    });
    shared().barriers.outlast_partners(state);
  }

  /// A box is one atom from each strip. Those past the weight's ends come as zeros.
  void load_atoms(Atoms& to, int tile_column, int step, const Scheduler& scheduler, ptx::Barrier* full) const {
    constexpr int boxes = Atoms::across / Config::token_peers;
#pragma unroll
    for (int i = 0; i < boxes; ++i) {
      const int box = scheduler.token_peer * boxes + i;
      const int atom = tile_column / Config::atom_columns + box;
      load_for_peers<Config::token_peers>(to.atom(box, 0), arguments_.weights, atom * (Config::atom_bytes / 8),
                                          step * Atoms::strips, full,
                                          [&](int peer) { return scheduler.rank_of_token_peer(peer); });
    }
  }

  void consume() const {
    constexpr int slice_step = gradient_slice * sizeof(typename Config::Value) / 16;  // In a descriptor.
    // The shuffle shows the assembler that a warp has one descriptor.
    const int first_token =
        Config::scatters ? ptx::shuffle(ptx::thread_index() / Config::column_tile, 0) * Config::warp_tokens : 0;
    StageReleaser<Product> releaser(shared().barriers);
    const auto release = [&] {
      if constexpr (Config::scatters) ptx::sync_warp();  // One lane releases what all have read.
      releaser.release();
    };
    PipelineState<Config::stages> state;
    TransposedSlice buffers[2];
    Scheduler().for_each_tile(arguments_.call.m, [&](int column, int token) {
      Tile tile(arguments_.call, column);
      for (auto& accum : tile.accum) ptx::pin(accum);
      const auto multiply = [&](int step, bool follows_another) {
        ptx::wait(&shared().barriers.full[state.stage], state.parity);
        const u64 dy = ptx::describe_x(shared().dy[state.stage][first_token]);
#pragma unroll
        for (int slice = 0; slice < Tile::slices; ++slice) {
          TransposedSlice& weights = buffers[slice % 2];
          weights = tile.weights(shared().atoms[state.stage], step, slice);
          for (Words4& fragment : weights.fragments) ptx::pin(fragment);
          ptx::begin_products();
          ptx::wgmma<typename Config::Value>(tile.accum[0], weights.fragments[0], dy + slice * slice_step);
          ptx::wgmma<typename Config::Value>(tile.accum[1], weights.fragments[1], dy + slice * slice_step);
          ptx::commit_products();
          ptx::wait_for_products<1>();
          if (slice == 0 && follows_another) release();
        }
        state.advance();
      };
      multiply(0, false);  // A branch on the step would make the assembler serialise the products.
#pragma unroll 1
      for (int step = 1; step < steps(); ++step) multiply(step, true);
      ptx::wait_for_products<0>();
      for (auto& accum : tile.accum) ptx::pin(accum);
      release();
      tile.store(token + first_token);
    });
  }

  const WarpgroupGradientArguments& arguments_;
};

template <class Config>
void warpgroup_gradient(const WarpgroupGradientArguments& arguments) {
  WarpgroupGradient<Config>(arguments).run();
}

}  // namespace kernels
