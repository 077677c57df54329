// Writes y through shared memory and TMA, so that the stores drain during the next tile's products.
//
// A box is one slab's outputs for `box_tokens` tokens. Each warpgroup has a ring of `boxes` of them.
#pragma once

#include "linear/arguments.cuh"
#include "linear/epilogue.cuh"
#include "ptx/thread.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace kernels {

template <class Config>
class TmaStore {
  using T = OutputOf<Config>;
  static constexpr int tokens = Config::box_tokens;
  static constexpr int pairs = StripAccum<tokens>::count;
  static constexpr int row_bytes = (Config::gated ? 32 : 64) * (writes_codes<Config> ? 1 : 2);

 public:
  static constexpr int box_bytes = tokens * 128;
  static constexpr int bytes = Config::warpgroups * Config::boxes * box_bytes;

  TmaStore(const WarpgroupArguments& arguments, u8* memory)
      : arguments_(arguments), ring_(memory + warpgroup_ * Config::boxes * box_bytes) {}

  /// The whole warpgroup calls this, with the corner of its slab.
  template <class Accum>
  void write(int slab, int row, int token, i64 m, const Accum& accum) const {
    constexpr int parts = Accum::count / pairs;
    static_assert(parts * Config::slabs % Config::boxes == 0, "every tile starts at the first box");
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      u8* box = ring_ + (parts * slab + part) % Config::boxes * box_bytes;
      if (thread_ == 0) ptx::wait_for_stores_to_read<Config::boxes - 1>();
      sync_warpgroup();
#pragma unroll
      for (int i = 0; i < pairs; ++i) put(box, Accum::token_offset(i), accum.pairs[part * pairs + i]);
      ptx::publish_to_tma();
      sync_warpgroup();
      const int column = Config::gated ? row / 2 : row;
      if (const int first = token + part * tokens; is_grouped<Config> && first + tokens > m) {
        copy_out_pieces(box, column, first, static_cast<int>(m) - first);
      } else if (!is_grouped<Config> && !arguments_.has_y_map) {
        copy_out(box, column, token + part * tokens);
      } else if (thread_ == 0) {
        ptx::tma_store(arguments_.y, column, token + part * tokens, box);
        ptx::commit_stores();
      }
    }
  }

  /// The block must outlast TMA's reads.
  void drain() const {
    if (thread_ == 0) ptx::wait_for_stores_to_read<0>();
  }

 private:
  void sync_warpgroup() const { ptx::sync_warps(1 + warpgroup_, ptx::warpgroup_size); }

  /// TMA's swizzle, which repeats every eight tokens, also keeps a warp's lanes in different banks.
  static int swizzled(int byte) { return byte ^ byte / 128 % (row_bytes / 16) * 16; }

  void put(u8* box, int token_offset, AccumPair pair) const {
    const int plain = (lane_token(thread_) + token_offset % 8) * row_bytes + thread_ / 4 * (row_bytes / 32);
    T* to = reinterpret_cast<T*>(box + token_offset / 8 * 8 * row_bytes + swizzled(plain));
    if constexpr (Config::gated) {
      *to = round_to<T>(pair.at[0]);
    } else {
      store_pair(to, pair.at[0], pair.at[1]);
    }
  }

  /// For a y that TMA cannot write. Storing from registers would be unrolled over the whole tile, which
  /// doubles the time that a kernel takes to compile.
  void copy_out(const u8* box, int first_column, int first_token) const {
    constexpr int columns = row_bytes / sizeof(T);
    const LinearArguments& call = arguments_.call;
    const int column = thread_ % columns;
    if (first_column + column >= (Config::gated ? Config::n / 2 : Config::n)) return;
    T* y = static_cast<T*>(call.y) + first_token * call.y_stride + first_column + column;
    const int count = static_cast<int>(smaller<i64>(call.m - first_token, tokens));
#pragma unroll 1
    for (int token = thread_ / columns; token < count; token += ptx::warpgroup_size / columns) {
      y[token * call.y_stride] = *reinterpret_cast<const T*>(box + swizzled(token * row_bytes + column * sizeof(T)));
    }
  }

  /// For an expert's last tokens, after which TMA would overwrite the next one's. The rows of y are whole pieces.
  void copy_out_pieces(const u8* box, int first_column, int first_token, int count) const {
    constexpr int pieces = row_bytes / sizeof(Words4);
    const LinearArguments& call = arguments_.call;
    const int byte = thread_ % pieces * sizeof(Words4);
    if (thread_ == 0) ptx::commit_stores();  // `write` counts a group for each box.
    if (first_column + byte / sizeof(T) >= call.y_stride) return;
    T* y = static_cast<T*>(call.y) + first_token * call.y_stride + first_column + byte / sizeof(T);
#pragma unroll 1
    for (int token = thread_ / pieces; token < count; token += ptx::warpgroup_size / pieces) {
      *reinterpret_cast<Words4*>(y + token * call.y_stride) =
          *reinterpret_cast<const Words4*>(box + swizzled(token * row_bytes + byte));
    }
  }

  const int warpgroup_ = ptx::thread_index() / ptx::warpgroup_size;
  const int thread_ = ptx::thread_index() % ptx::warpgroup_size;
  const WarpgroupArguments& arguments_;
  u8* ring_;
};

}  // namespace kernels
