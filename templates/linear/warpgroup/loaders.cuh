// How the producer loads a tile's weights and x. The blocks of a cluster that need an operand each load a share of it
// by TMA, and multicast that to the others.
#pragma once

#include "layouts/atoms.cuh"
#include "linear/arguments.cuh"
#include "linear/decoders.cuh"
#include "linear/warpgroup/scheduler.cuh"
#include "linear/x_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

/// A cache policy is optional, and counts only without peers.
template <int Peers, class Rank>
void load_for_peers(void* to, const TensorMap& map, int column, int row, ptx::Barrier* full, Rank rank_of,
                    auto... policy) {
  if constexpr (Peers == 1) {
    ptx::tma_load(to, map, column, row, full, policy...);
  } else {
    u16 ranks = 0;
#pragma unroll
    for (int peer = 0; peer < Peers; ++peer) ranks |= 1 << rank_of(peer);
    ptx::tma_multicast(to, map, column, row, full, ranks);
  }
}

/// One of `Peers` boxes.
///
/// A share that lies past the end repeats the last box. It cannot be left out, since a partner that waited for nothing
/// from this block could run a whole phase ahead of it. Rows that no box fills are multiplied, and never stored.
template <int TileRows, int Peers>
struct Share {
  static constexpr int rows = TileRows / Peers;

  Share(const TmaOperand& operand, int total_rows, int tile_row, int peer, int rows_before = 0) : first(peer * rows) {
    const int last_box = static_cast<u32>(total_rows - 1) / rows * rows;
    const int whole_boxes = tile_row < last_box ? smaller(Peers, (last_box - tile_row) / rows) : 0;
    map = peer < whole_boxes ? &operand.whole : &operand.last;
    row = rows_before + smaller(tile_row + first, last_box);
    arriving_rows = whole_boxes * rows + (Peers - whole_boxes) * (total_rows - last_box);
  }

  template <class Rank>
  void load(void* to, int column, ptx::Barrier* full, Rank rank_of, auto... policy) const {
    load_for_peers<Peers>(to, *map, column, row, full, rank_of, policy...);
  }

  int first;  ///< In the tile.
  const TensorMap* map;
  int row;            ///< In the operand.
  int arriving_rows;  ///< From all the peers.
};

/// Of the weights, whose rows are strips.
template <class Weights, int Strips, int Peers>
struct AtomShare : Share<Strips, Peers> {
  using Share<Strips, Peers>::Share;

  template <class Rank>
  void load_step(u8* to, int step, ptx::Barrier* full, Rank rank_of, auto... policy) const {
    this->load(to, step * (Weights::atom_bytes / 8), full, rank_of, policy...);
  }
};

/// Large atoms go one at a time. Those past the end repeat the last strip's.
template <class Weights, int Strips, int Peers>
requires(Weights::atom_bytes > widest_box_bytes) struct AtomShare<Weights, Strips, Peers> {
  static constexpr int arriving_rows = Strips;

  AtomShare(const TmaOperand& operand, int strips, int tile_strip, int peer, int strips_before = 0)
      : first(peer * (Strips / Peers)),
        map(operand.whole),
        strip(strips_before + tile_strip + first),
        last_strip(strips_before + strips - 1) {}

  template <class Rank>
  void load_step(u8* to, int step, ptx::Barrier* full, Rank rank_of, auto... policy) const {
#pragma unroll 1
    for (int i = 0; i < Strips / Peers; ++i) {
      const int atom = smaller(strip + i, last_strip) * Weights::steps + step;
      load_for_peers<Peers>(to + i * atom_room(Weights::atom_bytes), map, 0, atom * large_atom_rows, full, rank_of,
                            policy...);
    }
  }

  int first;
  const TensorMap& map;
  int strip;
  int last_strip;
};

/// Atoms that differ in length have no boxes. A thread loads those of one slab, or again of the last, step after step.
/// The piece before them says where each lies.
template <class Weights>
class RaggedShare {
  static constexpr int slab_strips = 4;

 public:
  RaggedShare(const u8* weights, int strips, int tile_strip, int first_step)
      : first(ptx::thread_index() % warp_size * slab_strips),
        weights_(weights - sizeof(Words4)),
        entry_(Weights::table_entry(weights, smaller(tile_strip + first, (strips - 1) & -slab_strips), first_step) +
               2 * slab_strips),
        start_(ptx::read_index(entry_ - 2 * slab_strips)),
        length_(ptx::read_index(entry_ - slab_strips) - start_),
        next_end_(ptx::read_index(entry_)) {}

  /// Of the next step.
  int bytes() const { return length_ * int{sizeof(Words4)}; }

  template <class Rank>
  void load_step(u8* to, int /*step*/, ptx::Barrier* full, Rank /*rank_of*/, ptx::CachePolicy policy) {
    constexpr int entries_ahead = 32;  // Atoms follow the table, so there is no end to pass.
    ptx::tma_load_bytes(to, weights_ + i64{start_} * sizeof(Words4), bytes(), full, policy);
    // No value is handed on as it is, since that move would follow the read, and wait for it in every step.
    start_ += length_;
    length_ = next_end_ - start_;
    next_end_ = ptx::read_index(entry_ += slab_strips);
    ptx::prefetch_to_l2(entry_ + entries_ahead);
  }

  const int first;

 private:
  const u8* weights_;
  const int* entry_;
  int start_;
  int length_;
  int next_end_;
};

/// The producer's threads that load weights. Each arrives at the stage's barrier.
template <class Config>
constexpr int weight_loaders = RaggedWeights<typename Config::Weights> ? Config::warpgroups* Config::slabs : 1;

template <class Config>
using StageX = u8[Config::Weights::x_tiles][Config::token_tile][AtomLayout::x_tile_bytes];

/// Fills a stage with one tile's x. That takes `threads` of the producer, and `arrivals` arrive at the stage's barrier.
///
/// Adjacent columns come in boxes, from TMA.
template <class Config>
class XLoader {
  using Weights = typename Config::Weights;

 public:
  static constexpr int threads = 1;
  static constexpr int arrivals = 0;

  XLoader(const TmaOperand& x, const LinearArguments& call, const TileScheduler<Config>& scheduler, int row, int token)
      : weights_(call.weights),
        scheduler_(scheduler),
        row_(row),
        share_(x, is_grouped<Config> ? endless : static_cast<int>(call.m), token, scheduler.row_peer),
        column_(column_of(0)) {
    ptx::prefetch(*share_.map);
  }

  int counted_bytes() const { return share_.arriving_rows * Weights::x_tiles * AtomLayout::x_tile_bytes; }

  void load(StageX<Config>& to, int step, ptx::Barrier* full) {
#pragma unroll
    for (int tile = 0; tile < Weights::x_tiles; ++tile) {
      share_.load(to[tile][share_.first], column_ + tile * (Weights::columns / Weights::x_tiles), full,
                  [&](int peer) { return scheduler_.rank_of_row_peer(peer); });
    }
    if (step + 1 < TileScheduler<Config>::steps) column_ = column_of(step + 1);
  }

 private:
  static constexpr int endless = 0x7fffffff;  ///< An expert's last box runs on into the next one's tokens.

  int column_of(int step) const { return Weights::x_column(weights_, row_, scheduler_.step_of_k(step)); }

  const u8* weights_;
  const TileScheduler<Config>& scheduler_;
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

  XLoader(const TmaOperand& /*x*/, const LinearArguments& call, const TileScheduler<Config>& scheduler, int row,
          int token)
      : copier_(call, {row, token, smaller(Config::token_tile, static_cast<int>(call.m) - token),
                       scheduler.step_of_k(0), 1, ptx::thread_index() % threads}) {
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
