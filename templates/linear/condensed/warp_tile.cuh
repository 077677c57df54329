// A warp's accumulators: the products of a stage, and the way to y.
//
// Its lanes are 4 along rows by 8 along tokens. A lane has `thread_rows` adjacent rows, and four adjacent tokens of
// every 32. Shared memory serves loads of 16 bytes eight lanes at a time, and those read 128 adjacent bytes of one
// column of x, so whatever the positions are, no two meet in a bank.
#pragma once

#include "linear/condensed/stage.cuh"
#include "linear/epilogue.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
class WarpTile {
  using Stage = CondensedStage<Config>;
  using Four = Vector<float, 4>;
  static constexpr int thread_rows = Config::thread_rows;
  static constexpr int thread_tokens = Config::token_tile / 8;
  static constexpr int bands = thread_rows / Config::band_rows;

 public:
  static constexpr int rows = 4 * thread_rows;

  /// The accumulators of 32 tokens on their way from lanes along tokens to lanes along rows, which y needs.
  struct Transit {
    alignas(16) float accum[4][8][rows + 4];
  };

  float accum[thread_tokens][thread_rows] = {};

  /// Rounding errors grow with the terms of one fp32 sum, so a long one is set aside now and then, in local memory.
  using Totals = Four[thread_tokens * thread_rows / 4];

  void add_to(Four* totals) {
#pragma unroll
    for (int i = 0; i < thread_tokens * thread_rows; i += 4) {
      float* own = &accum[i / thread_rows][i % thread_rows];
      const Four old = totals[i / 4];
      totals[i / 4] = {old.at[0] + own[0], old.at[1] + own[1], old.at[2] + own[2], old.at[3] + own[3]};
      own[0] = own[1] = own[2] = own[3] = 0;
      if (i % 16 == 12) ptx::sync_warp();  // Or all the loads would come first, and double the registers.
    }
  }

  void add(const Four* totals) {
#pragma unroll
    for (int i = 0; i < thread_tokens * thread_rows; ++i) {
      accum[i / thread_rows][i % thread_rows] += totals[i / 4].at[i % 4];
      if (i % 16 == 15) ptx::sync_warp();
    }
  }

  void multiply(const Stage& stage) {
#pragma unroll(Config::unrolled_runs)
    for (int run = 0; run < Stage::runs; ++run) {
      u32 offsets[bands];
      if constexpr (Config::expands) {
        for (u32& offset : offsets) offset = Stage::x_offset(run * Stage::run_values);
      } else {
        read(offsets, &stage.offsets[run][Stage::band_of(warp_row_ + lane_row_)]);
      }
#pragma unroll
      for (int i = 0; i < Stage::run_values; ++i) {
        float values[thread_rows];
        read(values, &stage.values[run * Stage::run_values + i][warp_row_ + lane_row_]);
        const u8* x = reinterpret_cast<const u8*>(&stage.x[Stage::x_index(i) + 4 * token_lane_]);
#pragma unroll
        for (int band = 0; band < bands; ++band) {
          multiply_band(band, values, reinterpret_cast<const Four*>(x + offsets[band]));
        }
      }
    }
  }

  void store(const LinearArguments& arguments, int block_row, i64 block_token, Transit& transit) const {
    constexpr int pairs = rows / 2;
    const int row = lane_ % pairs * 2;
    const Epilogue<Config> epilogue(arguments, block_row + warp_row_ + row);
#pragma unroll
    for (int first = 0; first < thread_tokens; first += 4) {
#pragma unroll
      for (int i = 0; i < 4 * thread_rows; i += 4) {
        const float* own = &accum[first + i / thread_rows][i % thread_rows];
        *reinterpret_cast<Four*>(&transit.accum[i / thread_rows][token_lane_][lane_row_ + i % thread_rows]) = {
            own[0], own[1], own[2], own[3]};
      }
      ptx::sync_warp();
#pragma unroll 1
      for (int four = lane_ / pairs; four < 8; four += warp_size / pairs) {
        FourTokens tokens;
#pragma unroll
        for (int i = 0; i < 4; ++i) tokens.pairs[i] = *reinterpret_cast<const AccumPair*>(&transit.accum[i][four][row]);
        epilogue.store(block_token + 8 * first + 4 * four, tokens);
      }
      ptx::sync_warp();
    }
  }

 private:
  struct FourTokens {
    static constexpr int count = 4;
    static constexpr int token_offset(int i) { return i; }

    AccumPair pairs[count];
  };

  template <class T, int Count>
  static void read(T (&to)[Count], const T* from) {
    constexpr int at_once = smaller(Count, 4);
#pragma unroll
    for (int first = 0; first < Count; first += at_once) {
      const Vector<T, at_once> loaded = *reinterpret_cast<const Vector<T, at_once>*>(from + first);
#pragma unroll
      for (int i = 0; i < at_once; ++i) to[first + i] = loaded.at[i];
    }
  }

  void multiply_band(int band, const float (&values)[thread_rows], const Four* column) {
#pragma unroll
    for (int first = 0; first < thread_tokens; first += 4) {
      const Four x = column[2 * first];
#pragma unroll
      for (int i = 0; i < 4 * Config::band_rows; ++i) {
        const int row = Stage::row_of(band, i % Config::band_rows);
        accum[first + i / Config::band_rows][row] += values[row] * x.at[i / Config::band_rows];
      }
    }
  }

  /// Where 32 rows keep the same columns, neighbouring lanes take the same tokens: sixteen lanes are served at a time
  /// if each pair reads one address.
  static constexpr bool pairs_share_x = Config::pairs_share_x;

  const int lane_ = ptx::thread_index() % warp_size;
  const int warp_row_ = ptx::thread_index() / warp_size * rows;
  const int token_lane_ = (pairs_share_x ? lane_ / 2 : lane_) % 8;
  const int lane_row_ =
      pairs_share_x ? lane_ % 2 * 16 + lane_ / 16 * (thread_rows == 8 ? 8 : 32) : lane_ / 8 * thread_rows;
};

/// Adds the accumulators of the blocks of a cluster that divide k. The totals of warp w end in block `w % split`.
template <class Config>
struct SplitK {
  using Four = Vector<float, 4>;
  static constexpr int split = Config::split;
  static constexpr int owned_warps = Config::threads / warp_size / split;
  static constexpr int rows = Config::thread_rows;
  static constexpr int tokens = Config::token_tile / 8;

  /// It takes the place of the stages, once no block of the cluster uses them. Senders are counted on from the owner.
  struct Inbox {
    Four from[split > 1 ? split - 1 : 1][owned_warps][tokens * rows / 4][warp_size];
  };

  /// Before a barrier of the block.
  static void open(ptx::Barrier* arrived) {
    if (ptx::thread_index() != 0) return;
    ptx::initialize(arrived, 1);
    ptx::publish_barriers();
  }

  /// Returns whether this warp has the totals. The order of the additions is fixed.
  static bool add(float (&accum)[tokens][rows], Inbox& inbox, ptx::Barrier* arrived) {
    const int lane = ptx::thread_index() % warp_size;
    const int warp = ptx::thread_index() / warp_size;
    const int rank = ptx::block_index() % split;
    const int owner = warp % split;
    const auto for_each_four = [&](int sender, auto visit) {
#pragma unroll
      for (int i = 0; i < tokens * rows; i += 4) {
        visit(&accum[i / rows][i % rows], inbox.from[sender][warp / split][i / 4][lane]);
      }
    };

    if (ptx::thread_index() == 0) ptx::arrive_expecting(arrived, sizeof(Inbox));
    ptx::arrive_at_cluster();
    ptx::wait_for_cluster();
    if (owner != rank) {
      for_each_four((rank + split - 1 - owner) % split, [&](const float* own, Four& slot) {
        ptx::send_to_peer(&slot, owner, Four{own[0], own[1], own[2], own[3]}, arrived);
      });
      return false;
    }
    ptx::wait(arrived, 0);
#pragma unroll 1
    for (int sender = 0; sender < split - 1; ++sender) {
      for_each_four(sender, [](float* own, const Four sent) {
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] += sent.at[i];
      });
    }
    return true;
  }
};

}  // namespace kernels
