// Larger batches on the CUDA cores, in true fp32, for weights in records: any pattern and type, unless x is quantised.
//
// A block owns `row_tile` rows by `token_tile` tokens, a warp 32 or 64 of those rows, and the `split` blocks of a
// cluster divide k. Each step of k is loaded during the products of the last one, and then laid out in shared memory:
// the kept values side by side, and x transposed, so that a position names one stretch of adjacent tokens.
//
//   values     offsets          x   token 0 1 2 3 ...
//   | a b c |  | 1 4 6 |     column 1   . . . . .         accum += a · column 1 + b · column 4 + c · column 6
//                            column 4   . . . . .
//
// A thread loads x once for all of its rows that share a grain.
#pragma once

#include "linear/condensed/stage.cuh"
#include "linear/condensed/warp_tile.cuh"
#include "linear/rasterisation.cuh"

namespace kernels {

template <class Config>
class CondensedBlock {
  using Order = Rasterisation<Config::n, Config::row_tile, Config::token_tile>;
  using Stage = CondensedStage<Config>;
  using Accumulator = SplitK<Config>;
  static constexpr int split = Config::split;
  static constexpr int decoded_rows = Config::row_tile / Config::threads;  ///< By each thread.

  struct Ending {
    typename WarpTile<Config>::Transit transits[Accumulator::owned_warps];
    typename Conditional<(split > 1), typename Accumulator::Inbox, u8>::Type inbox;
  };
  struct Shared {
    union {
      Stage stages[2];
      Ending ending;
    };
    ptx::Barrier inbox_full;
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

 public:
  explicit CondensedBlock(const LinearArguments& arguments) : arguments_(arguments) {}

  void run() {
    const int rank = ptx::block_index() % split;
    const int first_step = i64{rank} * Stage::steps / split;
    const int end_step = i64{rank + 1} * Stage::steps / split;

    if constexpr (split > 1) Accumulator::open(&shared().inbox_full);
    if (!arguments_.constant_weights) ptx::wait_for_previous_kernel();
    load_weights(first_step, /*streams=*/true);
    ptx::wait_for_previous_kernel();
    x_.load(first_step);

    // Between two barriers a warp multiplies one stage and fills the other. If `staggers`, half of each scheduler's
    // warps do so in the opposite order, so that the products never pause.
    const bool fills_first = Config::staggers && ptx::thread_index() / warp_size / 4 % 2 == 1;
    typename WarpTile<Config>::Totals local = {};
    auto* totals = local + (arguments_.m < 0);  // An index that the compiler cannot know keeps them out of registers.
#pragma unroll 1
    for (int step = first_step; step < end_step + fills_first; ++step) {
      if (step < end_step) {
        x_.store(stage(step));
        store_weights(step);
      }
      if constexpr (Config::run_steps > 0) {  // Here no loads hold registers.
        if ((step + 1) % Config::run_steps == 0) tile_.add_to(totals);
      }
      if (step + 1 < end_step) {
        x_.load(step + 1);
        load_weights(step + 1, /*streams=*/false);
      }
      if (!fills_first) meet();
      if (step - fills_first >= first_step) tile_.multiply(stage(step - fills_first));
      if (fills_first && step < end_step) meet();
    }
    if constexpr (Config::run_steps > 0) tile_.add(totals);
    finish();
  }

 private:
  static Shared& shared() { return ptx::shared_memory<Shared>(); }
  static Stage& stage(u32 step) { return shared().stages[step % 2]; }

  /// Unlike `sync_block`, warps may reach it at different places.
  static void meet() { ptx::sync_warps(1, Config::threads); }

  static int tile_row(int i) { return i * Config::threads + ptx::thread_index(); }

  /// Rows past n repeat the last, and their accumulators are never stored.
  int weight_row(int i) const { return smaller(corner_.row + tile_row(i), Config::n - 1); }

  void load_weights(int step, bool streams) {
#pragma unroll
    for (int i = 0; i < decoded_rows; ++i) rows_[i].load(arguments_.weights, weight_row(i), step, streams);
  }

  void store_weights(int step) const {
#pragma unroll
    for (int i = 0; i < decoded_rows; ++i)
      rows_[i].store(arguments_.weights, weight_row(i), step, stage(step), tile_row(i));
  }

  void finish() {
    Ending& ending = shared().ending;
    if constexpr (split == 1) {
      ptx::sync_block();
    } else if (!Accumulator::add(tile_.accum, ending.inbox, &shared().inbox_full)) {
      return;
    }
    tile_.store(arguments_, corner_.row, corner_.token, ending.transits[ptx::thread_index() / warp_size / split]);
  }

  const LinearArguments& arguments_;
  const typename Order::Corner corner_ = Order(arguments_.m)[ProductBlock<Config>::index() / split];
  XTransposer<Config> x_{arguments_, corner_.token};
  RowDecoder<Config> rows_[decoded_rows];
  WarpTile<Config> tile_;
};

template <class Config>
void condensed(const LinearArguments& arguments) {
  static_assert(GatherWeights<typename Config::Weights>);
  CondensedBlock<Config>(arguments).run();
}

}  // namespace kernels
