// The kept values' gradient on Hopper, with the scheduler and the barriers of linear/warpgroup.cuh.
//
// A block owns tiles of 128 rows of dW by `column_tile` columns, one after another, and each of its two consumer
// warpgroups 64 of those rows. A stage is 64 tokens, as TMA leaves them, and `wgmma` reads both operands transposed:
//
//   stage   | dy, rows 0-63 | dy, rows 64-127 | x, columns 0-63 | x, columns 64-127 | ... |
//
// Row peers share x. One warpgroup adds all the tokens in order, so the bits are the same each time.
#pragma once

#include "linear/kept_gradient/sampling.cuh"
#include "linear/warpgroup/pipeline.cuh"
#include "ptx/wgmma_outer.cuh"

namespace kernels {

template <class Config>
class WarpgroupKeptGradient {
  /// To the forward kernel's pieces, the columns of dW are tokens.
  struct Product : Config {
    static constexpr int token_tile = Config::column_tile, token_peers = 1;
    static constexpr int warpgroups = 2, slabs = 1, split = 1, turns = 1, skips = 0;
    struct Weights {
      static constexpr int steps = 1;
    };
  };
  using Scheduler = TileScheduler<Product>;
  using T = typename Config::Value;
  using Panel = u8[Config::step_tokens][panel_bytes];
  static constexpr int panel_columns = panel_bytes / sizeof(T);
  static constexpr int x_panels = Config::column_tile / panel_columns;
  static constexpr int consumer_threads = Scheduler::turn_threads;

  struct Stage {
    Panel dy[Product::warpgroups];
    Panel x[x_panels];
  };
  struct Shared {
    Stage stages[Config::stages];
    SamplingSpace spaces[consumer_threads / warp_size];
    StageBarriers<Product> barriers;
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);
  static_assert(Config::row_tile == Product::warpgroups * panel_columns);

 public:
  explicit WarpgroupKeptGradient(const WarpgroupKeptGradientArguments& arguments) : arguments_(arguments) {}

  void run() const {
    if (ptx::thread_index() < Config::stages) {
      shared().barriers.initialize(ptx::thread_index(), 1);
      ptx::publish_barriers();
    }
    ptx::sync_block();
    if constexpr (Scheduler::partners > 1) {
      ptx::arrive_at_cluster();
      ptx::wait_for_cluster();
    }
    ptx::wait_for_previous_kernel();
    if (ptx::thread_index() >= consumer_threads) {
      ptx::lower_registers<40>();
      if (ptx::thread_index() == consumer_threads) produce();
    } else {
      ptx::raise_registers<232>();
      consume();
    }
  }

 private:
  static Shared& shared() { return ptx::shared_memory<Shared>(); }
  int steps() const { return static_cast<int>(ceil_div(arguments_.call.m, Config::step_tokens)); }

  /// What lies past the operands' ends comes as zeros.
  void produce() const {
    constexpr int own_panels = x_panels / Config::row_peers;
    const Scheduler scheduler;
    PipelineState<Config::stages> state;
    scheduler.for_each_tile(Config::k, [&](int row, int column) {
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, state.advance()) {
        Stage& stage = shared().stages[state.stage];
        ptx::Barrier* full = &shared().barriers.full[state.stage];
        const int token = step * Config::step_tokens;
        shared().barriers.wait_until_empty(state);
        ptx::arrive_expecting(full, sizeof(Stage));
#pragma unroll
        for (int i = 0; i < Product::warpgroups; ++i) {
          ptx::tma_load(stage.dy[i], arguments_.dy, row + i * panel_columns, token, full);
        }
#pragma unroll
        for (int i = 0; i < own_panels; ++i) {
          const int panel = scheduler.row_peer * own_panels + i;
          load_for_peers<Config::row_peers>(stage.x[panel], arguments_.x, column + panel * panel_columns, token, full,
                                            [&](int peer) { return scheduler.rank_of_row_peer(peer); });
        }
      }
    });
    shared().barriers.outlast_partners(state);
  }

  void consume() const {
    constexpr int slice_tokens = 16;
    constexpr int slice_step = slice_tokens * panel_bytes / 16;  // In a descriptor.
    // The shuffle shows the assembler that a warp has one descriptor.
    const int warp = ptx::shuffle(ptx::thread_index() / warp_size, 0);
    StageReleaser<Product> releaser(shared().barriers);
    PipelineState<Config::stages> state;
    Scheduler().for_each_tile(Config::k, [&](int row, int column) {
      float accum[Config::column_tile / 2] = {};
      ptx::pin(accum);
      const auto multiply = [&] {
        const Stage& stage = shared().stages[state.stage];
        const u64 dy = ptx::describe_transposed_x(stage.dy[warp / 4], sizeof(Panel));
        const u64 x = ptx::describe_transposed_x(stage.x, sizeof(Panel));
        ptx::wait(&shared().barriers.full[state.stage], state.parity);
        ptx::begin_products();
#pragma unroll
        for (int slice = 0; slice < Config::step_tokens / slice_tokens; ++slice) {
          ptx::wgmma_outer<T>(accum, dy + slice * slice_step, x + slice * slice_step);
        }
        ptx::commit_products();
        state.advance();
      };
      multiply();
#pragma unroll 1
      for (int step = 1; step < steps(); ++step) {
        multiply();
        ptx::wait_for_products<1>();
        releaser.release();
      }
      ptx::wait_for_products<0>();
      ptx::pin(accum);
      releaser.release();
      store_kept<Config>(arguments_.call, accum, row + warp * SamplingSpace::rows, column, shared().spaces[warp]);
    });
  }

  const WarpgroupKeptGradientArguments& arguments_;
};

template <class Config>
void warpgroup_kept_gradient(const WarpgroupKeptGradientArguments& arguments) {
  WarpgroupKeptGradient<Config>(arguments).run();
}

}  // namespace kernels
