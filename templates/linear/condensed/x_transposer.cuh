// Brings a step of x through registers into a stage, transposed and in fp32.
//
// A lane loads four columns of a token, and a warp 32 columns of four tokens. It stores one column at a time, and lane
// 8t + q then writes to bank 4q + t, counted from some first one.
#pragma once

#include "linear/arguments.cuh"
#include "linear/condensed/stage.cuh"
#include "numbers.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
class XTransposer {
  using T = typename Config::Value;
  using Stage = CondensedStage<Config>;
  using Four = Packed<T, 4>;
  static constexpr int tokens_at_once = Config::threads / 8;
  static constexpr int token_turns = Config::token_tile / tokens_at_once;
  static constexpr int column_turns = ceil_div(Stage::columns, 32);
  static constexpr bool has_whole_fours =
      Config::k % 4 == 0 &&
      (Stage::slices == 1 ? Stage::columns % 4 == 0 : Stage::width % 4 == 0 && Stage::grain_columns % 4 == 0);

 public:
  XTransposer(const LinearArguments& arguments, i64 first_token)
      : stride_(arguments.x_stride),
        first_row_(static_cast<const T*>(arguments.x) + first_token * stride_),
        last_token_(smaller<i64>(arguments.m - first_token, Config::token_tile) - 1),
        is_aligned_(reinterpret_cast<u64>(arguments.x) % sizeof(Four) == 0 && stride_ % 4 == 0) {}

  void load(int step) {
    if (has_whole_fours && is_aligned_) {
      for_each_four([&](Four& four, int token, int column) {
        const T* from = row_of(token) + Stage::layer_column(step, column_ + column);
        four = exists(step, column_ + column) ? *reinterpret_cast<const Four*>(from) : Four{};
      });
    } else {
      for_each_four([&](Four& four, int token, int column) { four = load_singly(step, token, column_ + column); });
    }
  }

  void store(Stage& stage) {
    float* own = stage.x + (Stage::x_index(column_) + token_);
    for_each_four([&](const Four& four, int token, int column) {
#pragma unroll
      for (int i = 0; i < 4; ++i) own[Stage::x_index(column + i) + token] = four[i];
    });
  }

 private:
  /// Tokens and columns are counted on from this thread's first.
  template <class Visit>
  void for_each_four(Visit visit) {
#pragma unroll
    for (int i = 0; i < token_turns * column_turns; ++i) {
      visit(fours_[i], i / column_turns * tokens_at_once, i % column_turns * 32);
    }
  }

  /// Tokens past m repeat the last, and their sums are never stored.
  const T* row_of(int token) const { return first_row_ + smaller<u32>(token_ + token, last_token_) * stride_; }

  static bool exists(int step, int column) {
    constexpr bool has_whole_steps = Config::k % Stage::spanned_columns == 0;
    return (Stage::columns % 32 == 0 || column < Stage::columns) && !Stage::is_past_grain(step, column) &&
           (has_whole_steps || Stage::layer_column(step, column) < Config::k);
  }

  Four load_singly(int step, int token, int column) const {
    const T* row = row_of(token);
    Four four = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 bits = exists(step, column + i) ? bits_of(row[Stage::layer_column(step, column + i)]) : 0;
      four.words.at[i / values_per_word<T>] |= bits << 16 * (i % values_per_word<T>);
    }
    return four;
  }

  const int token_ = ptx::thread_index() / 8;
  const int column_ = ptx::thread_index() % 8 * 4;
  const i64 stride_;
  const T* const first_row_;
  const u32 last_token_;
  const bool is_aligned_;
  Four fours_[token_turns * column_turns];
};

}  // namespace kernels
