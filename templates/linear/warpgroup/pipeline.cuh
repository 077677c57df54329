// The ring of stages between the warpgroup kernel's producer and its consumers. It moves atoms, whatever is in them.
//
// A stage is one step of k: an atom from each of the tile's strips, and the same columns of each token. It is `full`
// when all its bytes have arrived, and `empty` when every consumer warp of every partner has read its own.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/warpgroup/arguments.cuh"
#include "linear/warpgroup/schedule.cuh"
#include "ptx/tensor_copy.cuh"

namespace kernels {

template <class Config>
struct Stages {
  static constexpr int count = Config::stages;
  static constexpr int strips = Config::row_tile / AtomLayout::rows;

  u8 x[count][Config::Weights::x_tiles][Config::token_tile][AtomLayout::x_tile_bytes];
  u8 atoms[count][strips][Config::Weights::atom_bytes];
};

template <class Config>
struct StageBarriers {
  ptx::Barrier full[Config::stages];
  ptx::Barrier empty[Config::stages];

  void initialize(int stage) {
    ptx::initialize(&full[stage], 1);
    ptx::initialize(&empty[stage], 4 * Config::warpgroups * Schedule<Config>::partners);
  }
};

/// A place in the ring.
template <int Count>
struct RingCursor {
  int stage = 0;
  u32 parity = 0;

  void advance() {
    if (++stage == Count) {
      stage = 0;
      parity ^= 1;
    }
  }
};

/// This block's share of one operand of a tile: one of `Peers` boxes, which it copies to all of them.
///
/// A share that lies past the end repeats the last box. It cannot be left out, since a partner that waited for nothing
/// from this block could run a whole phase ahead of it. Rows that no box fills are multiplied, and never stored.
template <int TileRows, int Peers>
struct Share {
  static constexpr int rows = TileRows / Peers;

  Share(const BoxedOperand& operand, int total_rows, int tile_row, int peer) : first(peer * rows) {
    const int last_box = static_cast<u32>(total_rows - 1) / rows * rows;
    const int whole_boxes = tile_row < last_box ? smaller(Peers, (last_box - tile_row) / rows) : 0;
    map = peer < whole_boxes ? &operand.whole : &operand.last;
    row = smaller(tile_row + first, last_box);
    arriving_rows = whole_boxes * rows + (Peers - whole_boxes) * (total_rows - last_box);
  }

  template <class Rank>
  void load(void* to, int column, ptx::Barrier* full, Rank rank_of) const {
    if constexpr (Peers == 1) {
      ptx::load_box(to, *map, column, row, full);
    } else {
      u16 ranks = 0;
#pragma unroll
      for (int peer = 0; peer < Peers; ++peer) ranks |= 1 << rank_of(peer);
      ptx::multicast_box(to, *map, column, row, full, ranks);
    }
  }

  int first;  ///< In the tile.
  const TensorMap* map;
  int row;            ///< In the operand.
  int arriving_rows;  ///< From all the peers.
};

/// One thread, which keeps the ring full.
template <class Config>
class Producer {
  static constexpr int x_tiles = Config::Weights::x_tiles;
  using Plan = Schedule<Config>;
  using WeightShare = Share<Stages<Config>::strips, Plan::token_peers>;
  using XShare = Share<Config::token_tile, Plan::row_peers>;

 public:
  Producer(const WarpgroupArguments& arguments, Stages<Config>& stages, StageBarriers<Config>& barriers)
      : arguments_(arguments), stages_(stages), barriers_(barriers) {}

  void run() {
    // Weights do not depend on the previous kernel, so the first are on their way while it ends.
    int head_start = smaller(Config::stages, Plan::steps);
    schedule_.for_each_tile(arguments_.call.m, [&](int row, int token) {
      const WeightShare weights(arguments_.weights, ceil_div(Config::n, AtomLayout::rows), row / AtomLayout::rows,
                                schedule_.token_peer);
      const XShare x(arguments_.x, static_cast<int>(arguments_.call.m), token, schedule_.row_peer);
      const int bytes =
          weights.arriving_rows * sizeof(stages_.atoms[0][0]) + x.arriving_rows * x_tiles * AtomLayout::x_tile_bytes;
      ptx::prefetch(*x.map);
#pragma unroll 1
      for (int step = 0; step < head_start; ++step) open_stage(step, bytes, weights, step);
      if (head_start > 0) ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int step = 0; step < Plan::steps; ++step, cursor_.advance()) {
        if (step >= head_start) {
          wait_until_empty();
          open_stage(cursor_.stage, bytes, weights, step);
        }
        load_x(cursor_.stage, x, step);
      }
      head_start = 0;
    });
    if constexpr (Plan::partners > 1) {
      // The block must outlast its partners' arrivals at its barriers.
#pragma unroll 1
      for (int i = 0; i < Config::stages; ++i, cursor_.advance()) wait_until_empty();
    }
  }

 private:
  void wait_until_empty() const { ptx::wait(&barriers_.empty[cursor_.stage], cursor_.parity ^ 1); }

  int step_of_k(int step) const { return schedule_.slice * Plan::steps + step; }

  /// Announces the stage's bytes, and loads its weights.
  void open_stage(int stage, int bytes, const WeightShare& share, int step) const {
    ptx::arrive_expecting(&barriers_.full[stage], bytes);
    share.load(stages_.atoms[stage][share.first], step_of_k(step) * (Config::Weights::atom_bytes / 8),
               &barriers_.full[stage], [&](int peer) { return schedule_.rank_of_token_peer(peer); });
  }

  void load_x(int stage, const XShare& share, int step) const {
#pragma unroll
    for (int tile = 0; tile < x_tiles; ++tile) {
      const int column = (step_of_k(step) * x_tiles + tile) * (Config::Weights::columns / x_tiles);
      share.load(stages_.x[stage][tile][share.first], column, &barriers_.full[stage],
                 [&](int peer) { return schedule_.rank_of_row_peer(peer); });
    }
  }

  const WarpgroupArguments& arguments_;
  Stages<Config>& stages_;
  StageBarriers<Config>& barriers_;
  const Plan schedule_;
  RingCursor<Config::stages> cursor_;
};

}  // namespace kernels
