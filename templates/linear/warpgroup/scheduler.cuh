// Which tiles, and which steps of k, a block of the warpgroup kernel owns.
//
// The cluster's shape is `row_peers` × `token_peers` × `split` blocks, ranked in that order. Row peers have different
// rows, and multicast x to each other. Token peers have different tokens, and multicast the weights. Along the split,
// blocks own the same tile and different steps (split-K). Within a block, `turns` sets of warpgroups divide those
// again, step by step: one alone would mostly wait for itself, where it expands weights for few tokens.
#pragma once

#include "linear/arguments.cuh"
#include "linear/rasterisation.cuh"
#include "ptx/thread.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

template <class Config>
struct TileScheduler {
  static constexpr int row_peers = Config::row_peers;
  static constexpr int token_peers = Config::token_peers;
  static constexpr int slice_blocks = row_peers * token_peers;
  static constexpr int cluster = slice_blocks * Config::split;
  static constexpr int steps = Config::Weights::steps / Config::split;
  static_assert(Config::Weights::steps % (Config::split * Config::turns) == 0 && Config::stages % Config::turns == 0);

  /// Otherwise a block has one tile, and adds partial sums where its stages were.
  static constexpr bool is_persistent = Config::split == 1 && Config::turns == 1;

  static constexpr int turn_threads = Config::warpgroups * ptx::warpgroup_size;
  static int turn() { return Config::turns > 1 ? ptx::shuffle(ptx::thread_index() / turn_threads, 0) : 0; }

  /// This warp's strip of the tile in one of its slabs.
  static int strip(int slab) {
    const int warp = (Config::turns > 1 ? ptx::thread_index() % turn_threads : ptx::thread_index()) / warp_size;
    return (warp / 4 * Config::slabs + slab) * 4 + warp % 4;
  }

  /// The blocks that copy into this one's stages, itself included. It copies into theirs.
  static constexpr int partners = row_peers + token_peers - 1;

  const int rank = ptx::block_index() % cluster;
  const int row_peer = rank % row_peers;
  const int token_peer = rank / row_peers % token_peers;
  const int slice = rank / slice_blocks;

  int step_of_k(int step) const { return slice * steps + step; }

  int rank_of_row_peer(int peer) const { return rank + peer - row_peer; }
  int rank_of_token_peer(int peer) const { return rank + (peer - token_peer) * row_peers; }
  int rank_of_slice(int other) const { return rank + (other - slice) * slice_blocks; }
  int rank_of_partner(int index) const {
    return index < row_peers ? rank_of_row_peer(index)
                             : rank_of_token_peer((token_peer + 1 + index - row_peers) % token_peers);
  }

  /// Calls `visit(row, token)` with the corner of each of this block's tiles, which may lie past n or m.
  template <class Visit>
  void for_each_tile(i64 m, Visit visit) const {
    const Rasterisation<Config::n, Config::row_tile * row_peers, Config::token_tile * token_peers> order(m);
    u32 index = ptx::block_index() / cluster;
#pragma unroll 1
    do {
      const auto corner = order[index];
      visit(corner.row + row_peer * Config::row_tile, corner.token + token_peer * Config::token_tile);
      index += ptx::block_count() / cluster;
    } while (is_persistent && index < order.count());
  }
};

/// A block's tiles, each with the product that it belongs to. A grouped kernel has several products.
template <class Config>
struct ProductTiles {
  static bool read_weights_once(const LinearArguments& call) { return call.m <= Config::token_tile; }

  /// Calls `visit(call, row, token, first_strip)`. The last is where the product's weight starts in the tensor map.
  template <class Visit>
  static void for_each(const WarpgroupArguments& arguments, const TileScheduler<Config>& scheduler, Visit visit) {
    scheduler.for_each_tile(arguments.call.m, [&](int row, int token) { visit(arguments.call, row, token, 0); });
  }
};

}  // namespace kernels
