// The pipeline between the warpgroup kernel's producer and its consumers. It moves atoms, whatever is in them.
//
// A stage is one step of k: an atom from each of the tile's strips, and the same columns of each token. It is `full`
// when all its bytes have arrived, and `empty` when every consumer warp of every partner has read its own.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/warpgroup/loaders.cuh"

namespace kernels {

template <class Config>
struct Stages {
  static constexpr int strips = Config::row_tile / AtomLayout::rows;

  StageX<Config> x[Config::stages];
  u8 atoms[Config::stages][strips][atom_room(Config::Weights::atom_bytes)];
};

/// A place in the pipeline, for one who takes one of every `Turns` stages.
template <int Count, int Turns = 1>
struct PipelineState {
  int stage = 0;
  u32 parity = 0;

  void advance() {
    stage += Turns;
    if (Turns == 1 ? stage == Count : stage >= Count) {
      stage = Turns == 1 ? 0 : stage - Count;
      parity ^= 1;
    }
  }
};

template <class Config>
struct StageBarriers {
  ptx::Barrier full[Config::stages];
  ptx::Barrier empty[Config::stages];
  u32 users[Config::skips ? Config::stages : 1];  ///< See warpgroup/skipping.cuh.

  void initialize(int stage, int producers) {
    ptx::initialize(&full[stage], producers);
    ptx::initialize(&empty[stage], 4 * Config::warpgroups * TileScheduler<Config>::partners);
  }

  void wait_until_empty(const PipelineState<Config::stages>& state) {
    ptx::wait(&empty[state.stage], state.parity ^ 1);
  }

  /// A producer ends with it, since its block must outlast the partners' arrivals at these barriers.
  void outlast_partners(PipelineState<Config::stages> state) {
    if constexpr (TileScheduler<Config>::partners > 1) {
#pragma unroll 1
      for (int i = 0; i < Config::stages; ++i, state.advance()) wait_until_empty(state);
    }
  }
};

/// Hands a consumer warp's stages back to the producers, in order.
template <class Config>
class StageReleaser {
  using Scheduler = TileScheduler<Config>;

 public:
  explicit StageReleaser(StageBarriers<Config>& barriers) : barriers_(barriers) {}

  void release() {
    const int stage = state_.stage;
    state_.advance();
    if constexpr (Scheduler::partners == 1) {
      if (lane_ == 0) ptx::arrive(&barriers_.empty[stage]);
    } else if (lane_ < Scheduler::partners) {
      ptx::arrive_at_peer(&barriers_.empty[stage], partner_);
    }
  }

 private:
  StageBarriers<Config>& barriers_;
  const int lane_ = ptx::thread_index() % warp_size;
  const int partner_ = Scheduler().rank_of_partner(lane_);
  PipelineState<Config::stages, Config::turns> state_{Scheduler::turn()};
};

/// Keeps the pipeline full, tile after tile. The producer's first threads load the weights.
template <class Config>
class Producer {
  using Weights = typename Config::Weights;
  using Scheduler = TileScheduler<Config>;
  using Tiles = ProductTiles<Config>;
  static constexpr bool is_ragged = RaggedWeights<Weights>;
  static_assert(!is_ragged || Scheduler::token_peers == 1);

 public:
  Producer(const WarpgroupArguments& arguments, Stages<Config>& stages, StageBarriers<Config>& barriers)
      : arguments_(arguments), stages_(stages), barriers_(barriers) {}

  void run() {
    // The first of constant weights are on their way while the previous kernel ends.
    int head_start = arguments_.call.constant_weights ? smaller(Config::head_start, Scheduler::steps) : 0;
    if (head_start == 0) ptx::wait_for_previous_kernel();
    Tiles::for_each(arguments_, scheduler_, [&](const LinearArguments& call, int row, int token, int first_strip) {
      auto weights = share_of(call, row / AtomLayout::rows, first_strip);
      XLoader<Config> x(arguments_.x, call, scheduler_, row, token);
      const int bytes = same_bytes(weights) + (loads_x() ? x.counted_bytes() : 0);
#pragma unroll 1
      for (int step = 0; step < head_start; ++step) open_stage(step, bytes, weights, step);
      if (head_start > 0) ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int step = 0; step < Scheduler::steps; ++step, state_.advance()) {
        if (step >= head_start) {
          barriers_.wait_until_empty(state_);
          open_stage(state_.stage, bytes, weights, step);
        }
        if (loads_x()) x.load(stages_.x[state_.stage], step, &barriers_.full[state_.stage]);
      }
      head_start = 0;
    });
    barriers_.outlast_partners(state_);
  }

 private:
  static bool loads_x() { return !is_ragged || ptx::thread_index() % warp_size == 0; }

  auto share_of(const LinearArguments& call, int tile_strip, int strips_before) const {
    constexpr int strips = ceil_div(Config::n, AtomLayout::rows);
    if constexpr (is_ragged) {
      return RaggedShare<Weights>(call.weights, strips, tile_strip, scheduler_.step_of_k(0));
    } else {
      return AtomShare<Weights, Stages<Config>::strips, Scheduler::token_peers>(arguments_.weights, strips, tile_strip,
                                                                                scheduler_.token_peer, strips_before);
    }
  }

  /// Those that every step has.
  static int same_bytes(const auto& share) {
    if constexpr (is_ragged) {
      return 0;
    } else {
      return share.arriving_rows * Weights::atom_bytes;
    }
  }

  /// Announces the stage's bytes, and loads its weights.
  void open_stage(int stage, int bytes, auto& share, int step) const {
    if (ptx::thread_index() % XLoader<Config>::threads != 0) return;
    if constexpr (is_ragged) bytes += share.bytes();
    ptx::arrive_expecting(&barriers_.full[stage], bytes);
    share.load_step(
        stages_.atoms[stage][share.first], scheduler_.step_of_k(step), &barriers_.full[stage],
        [&](int peer) { return scheduler_.rank_of_token_peer(peer); }, policy_);
  }

  const WarpgroupArguments& arguments_;
  Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  const Scheduler scheduler_;
  const ptx::CachePolicy policy_ = ptx::cache_policy(Tiles::read_weights_once(arguments_.call));
  PipelineState<Config::stages> state_;
};

}  // namespace kernels
