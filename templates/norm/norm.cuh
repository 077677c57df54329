// All that lies between two products: adding the residual, RMSNorm or LayerNorm, and rounding to codes.
//
// A block owns one token, and a thread every few pieces of it, which stay in registers throughout.
#pragma once

#include "linear/staging/x_codes.cuh"
#include "norm/arguments.cuh"
#include "ptx/memory.cuh"

namespace kernels {

template <class Config>
class NormToken {
  using Piece = XPiece<typename Config::Value>;
  static constexpr int row_pieces = Config::k / piece_columns;
  static constexpr int pieces = ceil_div(row_pieces, Config::threads);

 public:
  explicit NormToken(const NormArguments& arguments) : arguments_(arguments) {}

  void run() {
    // The weights come from memory, while x will be in L2.
    for_each_piece([&](int, int at) {
      if (arguments_.weight != nullptr) ptx::prefetch_to_l2(static_cast<const Piece*>(arguments_.weight) + at);
      if (arguments_.bias != nullptr) ptx::prefetch_to_l2(static_cast<const Piece*>(arguments_.bias) + at);
    });
    if (arguments_.y_scale != nullptr) ptx::prefetch_to_l2(arguments_.y_scale);
    if (arguments_.feeds_layer) ptx::release_next_kernel();
    ptx::wait_for_previous_kernel();

    Piece residual[pieces] = {};
    Piece weight[pieces] = {};
    load(held_, arguments_.x, first_);
    load(residual, arguments_.residual, first_);
    load(weight, arguments_.weight, 0);
    if (arguments_.residual != nullptr) update([&](int i, int j) { return held_[i][j] + residual[i][j]; });
    store(arguments_.sum);

    const float mean = Config::centres ? mean_of(0, [](float value) { return value; }) : 0;
    const float variance = mean_of(1, [&](float value) { return (value - mean) * (value - mean); });
    const float factor = ptx::inverse_root(variance + arguments_.epsilon);
    Piece bias[pieces] = {};
    load(bias, arguments_.bias, 0);
    const bool has_weight = arguments_.weight != nullptr;
    update([&](int i, int j) { return (held_[i][j] - mean) * factor * (has_weight ? weight[i][j] : 1) + bias[i][j]; });
    store(arguments_.y);
    if constexpr (!is_same<typename Config::Code, void>) store_codes();
  }

 private:
  /// Calls `visit` with the index of each of this thread's pieces, and its place in the row.
  template <class Visit>
  static void for_each_piece(Visit visit) {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const int at = i * Config::threads + ptx::thread_index();
      if (row_pieces % Config::threads == 0 || at < row_pieces) visit(i, at);
    }
  }

  /// Each reduction has its own, so that none needs a second barrier.
  static u32* scratch(int reduction) { return &ptx::shared_memory<u32>() + reduction * warp_size; }

  static void load(Piece (&to)[pieces], const void* from, i64 first) {
    if (from != nullptr) for_each_piece([&](int i, int at) { to[i] = static_cast<const Piece*>(from)[first + at]; });
  }

  void store(void* to) const {
    if (to != nullptr) for_each_piece([&](int i, int at) { static_cast<Piece*>(to)[first_ + at] = held_[i]; });
  }

  template <class Value>
  void update(Value value) {
    for_each_piece([&](int i, int) {
      float values[piece_columns];
#pragma unroll
      for (int j = 0; j < piece_columns; ++j) values[j] = value(i, j);
      held_[i] = Piece::rounded(values);
    });
  }

  template <class Visit>
  void for_each_value(Visit visit) const {
    for_each_piece([&](int i, int) {
#pragma unroll
      for (int j = 0; j < piece_columns; ++j) visit(held_[i][j]);
    });
  }

  template <class Term>
  float mean_of(int reduction, Term term) const {
    float sum = 0;
    for_each_value([&](float value) { sum += term(value); });
    return block_sum<Config::threads>(sum, scratch(reduction)) * (1.0F / Config::k);
  }

  void store_codes() const {
    if (is_same<typename Config::Code, fp8> && arguments_.y_scale != nullptr) return store_static_codes();
    u32 largest = 0;
    for_each_value([&](float value) { largest = larger(largest, magnitude_bits(value)); });
    const TokenRounder<typename Config::Code, false> rounder(block_maximum<Config::threads>(largest, scratch(2)));
    for_each_piece([&](int i, int at) {
      static_cast<CodePiece*>(arguments_.codes)[first_ + at] = rounder.codes([&](int j) { return held_[i][j]; });
    });
    if (ptx::thread_index() == 0) arguments_.scales[ptx::block_index()] = rounder.scale();
  }

  void store_static_codes() const {
    const TokenRounder<typename Config::Code, true> rounder(0, *arguments_.y_scale);
    for_each_piece([&](int i, int at) {
      static_cast<CodePiece*>(arguments_.codes)[first_ + at] =
          rounder.codes([&](int j) { return nan_unless_finite(held_[i][j]); });
    });
  }

  const NormArguments& arguments_;
  const i64 first_ = i64{ptx::block_index()} * row_pieces;
  Piece held_[pieces] = {};
};

template <class Config>
void normalise(const NormArguments& arguments) {
  NormToken<Config>(arguments).run();
}

}  // namespace kernels
