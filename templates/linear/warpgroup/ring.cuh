// The ring of stages between the warpgroup kernel's producer and its consumers. It moves atoms, whatever is in them.
//
// A stage is one step of k: an atom from each of the tile's strips, and the same columns of each token. It is `full`
// when all its bytes have arrived, and `empty` when every consumer warp of every partner has read its own.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/warpgroup/x_loader.cuh"

namespace kernels {

template <class Config>
struct Stages {
  static constexpr int strips = Config::row_tile / AtomLayout::rows;

  StageX<Config> x[Config::stages];
  u8 atoms[Config::stages][strips][atom_room(Config::Weights::atom_bytes)];
};

template <class Config>
struct StageBarriers {
  ptx::Barrier full[Config::stages];
  ptx::Barrier empty[Config::stages];
  u32 users[Config::skips ? Config::stages : 1];  ///< See warpgroup/skipping.cuh.

  void initialize(int stage) {
    ptx::initialize(&full[stage], 1 + XLoader<Config>::arrivals);
    ptx::initialize(&empty[stage], 4 * Config::warpgroups * TileSchedule<Config>::partners);
  }
};

/// A place in the ring, for one who takes one of every `Turns` stages.
template <int Count, int Turns = 1>
struct RingCursor {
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

/// Hands a consumer warp's stages back to the producers, in order.
template <class Config>
class StageReleaser {
  using Schedule = TileSchedule<Config>;

 public:
  explicit StageReleaser(StageBarriers<Config>& barriers) : barriers_(barriers) {}

  void release() {
    const int stage = cursor_.stage;
    cursor_.advance();
    if constexpr (Schedule::partners == 1) {
      if (lane_ == 0) ptx::arrive(&barriers_.empty[stage]);
    } else if (lane_ < Schedule::partners) {
      ptx::arrive_at_peer(&barriers_.empty[stage], partner_);
    }
  }

 private:
  StageBarriers<Config>& barriers_;
  const int lane_ = ptx::thread_index() % warp_size;
  const int partner_ = Schedule().rank_of_partner(lane_);
  RingCursor<Config::stages, Config::turns> cursor_{Schedule::turn()};
};

}  // namespace kernels
