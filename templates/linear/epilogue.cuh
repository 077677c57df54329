// From sums to y: scales, bias, activation, gate, residual, and one rounding.
//
// Every family gives a thread the sums of two adjacent rows of the weight. They are two columns of y or, in a gated
// layer, whose rows are interleaved when it is loaded, the gate and the up projection of one.
#pragma once

#include "linear/activations.cuh"
#include "linear/arguments.cuh"
#include "numbers.cuh"
#include "ptx/memory.cuh"

namespace kernels {

using SumPair = Vector<float, 2>;

template <class Sum>
SumPair as_floats(Vector<Sum, 2> sums) {
  return {static_cast<float>(sums.at[0]), static_cast<float>(sums.at[1])};
}

/// The sums of a single token.
struct TokenSums {
  static constexpr int count = 1;
  static constexpr int token_offset(int /*i*/) { return 0; }

  SumPair pairs[count];
};

template <class Config>
class Epilogue {
  using T = typename Config::Value;
  using Scaling = typename Config::Weights::Scaling;

 public:
  /// Starts to load the bias and scales of rows `row` and `row + 1`, so make it before the sums are needed. They may be
  /// past n.
  Epilogue(const LinearArguments& arguments, int row) : arguments_(arguments), column_(Config::gated ? row / 2 : row) {
    if (Scaling::has_row_scales && row < Config::n) {
      scales_ = {Scaling::row_scale(arguments.weights, row), Scaling::row_scale(arguments.weights, row + 1)};
    }
    if (const T* bias = static_cast<const T*>(arguments.bias); bias != nullptr && row < Config::n) {
      bias_[0] = bias[column_];
      if (Config::gated || has_second()) bias_[1] = bias[column_ + (Config::gated ? columns : 1)];
    }
  }

  /// A warp calls it before a long mainloop, so that the scales of the tile's tokens are at hand after it.
  void prefetch_x_scales(i64 first_token, int lane) const {
    const i64 token = first_token + 8 * lane;
    if (has_x_scales && 8 * lane < Config::token_tile && token < arguments_.m) {
      ptx::prefetch_line(arguments_.x_scales + token * arguments_.x_scale_stride);
    }
  }

  // Both steps take `sums.pairs[i]`, which belongs to token `first_token + Sums::token_offset(i)`, and pass over the
  // tokens past m. The loops are unrolled over a tile, so each choice that is made at run time stands outside them.

  /// Turns the sums into outputs, not yet rounded.
  template <class Sums>
  void finish(i64 first_token, Sums& sums) const {
    if constexpr (Scaling::has_row_scales || has_x_scales) scale(first_token, sums);
#pragma unroll
    for (int i = 0; i < Sums::count; ++i) sums.pairs[i] = activate(sums.pairs[i]);
    if (const T* residual = static_cast<const T*>(arguments_.residual)) {
      for_each_token(residual, arguments_.residual_stride, first_token, sums, [&](const T* from, SumPair& pair) {
        pair.at[0] += ptx::to_float(from[0]);
        if (has_second()) pair.at[1] += ptx::to_float(from[1]);
      });
    }
  }

  template <class Sums>
  void write(i64 first_token, Sums& sums) const {
    T* y = static_cast<T*>(arguments_.y);
    if (has_second() && reinterpret_cast<u64>(y) % (2 * sizeof(T)) == 0 && arguments_.y_stride % 2 == 0) {
      for_each_token(y, arguments_.y_stride, first_token, sums,
                     [](T* to, SumPair pair) { store_pair(to, pair.at[0], pair.at[1]); });
    } else {
      for_each_token(y, arguments_.y_stride, first_token, sums, [&](T* to, SumPair pair) {
        to[0] = round_to<T>(pair.at[0]);
        if (has_second()) to[1] = round_to<T>(pair.at[1]);
      });
    }
  }

  template <class Sums>
  void store(i64 first_token, Sums sums) const {
    finish(first_token, sums);
    write(first_token, sums);
  }

 private:
  static constexpr int columns = Config::gated ? Config::n / 2 : Config::n;
  static constexpr bool has_x_scales = sizeof(typename Scaling::Operand) == 1;

  template <class Sums>
  void scale(i64 first_token, Sums& sums) const {
    // Multiplying each offset by the stride would keep them all in registers through the mainloop.
    const bool is_shared = !has_x_scales || (Scaling::layout().has_x_scale && arguments_.x_scale_stride == 0);
    const int own_scales = is_shared ? 0 : static_cast<int>(arguments_.m - first_token);
    const float shared = has_x_scales && is_shared ? *arguments_.x_scales : 1;
#pragma unroll
    for (int i = 0; i < Sums::count; ++i) {
      const int token = Sums::token_offset(i);
      const float x_scale = token < own_scales ? (arguments_.x_scales + first_token)[token] : shared;
      sums.pairs[i] = {sums.pairs[i].at[0] * x_scale * scales_.at[0], sums.pairs[i].at[1] * x_scale * scales_.at[1]};
    }
    if constexpr (Config::has_outliers) {
      // `for_each_token` moves on by this thread's column, and the addend has two for each of a gated layer's.
      const float* addend = arguments_.addend + (Config::gated ? column_ : 0);
      for_each_token(addend, ceil_div(Config::n, 2) * 2, first_token, sums, [](const float* from, SumPair& pair) {
        pair = {pair.at[0] + from[0], pair.at[1] + from[1]};
      });
    }
  }

  template <class Element, class Sums, class Visit>
  void for_each_token(Element* matrix, i64 stride, i64 first_token, Sums& sums, Visit visit) const {
    if (column_ >= columns) return;
    const int tokens =
        static_cast<int>(smaller<i64>(arguments_.m - first_token, Sums::token_offset(Sums::count - 1) + 1));
    matrix += first_token * stride + column_;
#pragma unroll
    for (int i = 0; i < Sums::count; ++i) {
      // No load passes a branch. Four tokens' loads overlap, and more would spill a wide tile's registers.
      if (i % 4 == 0 && Sums::token_offset(i) >= tokens) break;
      if (Sums::token_offset(i) < tokens) visit(matrix, sums.pairs[i]);
      matrix += (Sums::token_offset(i + 1) - Sums::token_offset(i)) * stride;
    }
  }

  bool has_second() const { return !Config::gated && (columns % 2 == 0 || column_ + 1 < columns); }

  SumPair activate(SumPair sums) const {
    const float first = Config::activate(sums.at[0] + ptx::to_float(bias_[0]));
    const float second = sums.at[1] + ptx::to_float(bias_[1]);
    return Config::gated ? SumPair{first * second, 0} : SumPair{first, Config::activate(second)};
  }

  const LinearArguments& arguments_;
  int column_;
  T bias_[2] = {};
  SumPair scales_ = {1, 1};
};

}  // namespace kernels
