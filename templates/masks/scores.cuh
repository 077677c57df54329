// What becomes of a lane's products in one step: the bias, the mask and dropout.
//
// With no bias, a score stays a bare product until the row's top has been taken from it, and is scaled only then. One
// fused multiply-add for both would leave the rounding error of the scaled top, which overflows if that is huge.
#pragma once

#include "masks/strip.cuh"

namespace kernels::masks {

constexpr float log2_e = 1.44269504F;
constexpr float ln_2 = 0.693147181F;
constexpr float lowest_float = -0x1.fffffep127F;
inline float infinity() { return ptx::as_float(0x7f800000); }

/// What takes a score to base 2.
template <class Config>
float score_unit(const Operands& call) {
  return Config::bias ? log2_e : call.scale * log2_e;
}

template <class Config>
class StepScores {
  static constexpr bool by_columns = Config::by_columns;

 public:
  static constexpr int count = Config::step / 2;

  /// `pattern` is the step's, in either memory. Only this reads it, and only for a partial tile.
  StepScores(const Operands& call, const Item& item, const Step& step, const Pattern* pattern)
      : call_(call), item_(item), step_(step) {
    if (step.pattern == 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 word = pattern->words[item.first_token % tile_size + own_token(half)][ptx::thread_index() % 4];
      bits_[half] = Config::step == tile_size ? word : word >> Pattern::bit_of(step.first_token % tile_size);
    }
  }

  /// From products to scores, with -inf for those that the mask leaves out.
  void finish(float (&products)[count]) const {
    if constexpr (Config::bias) add_bias(products);
    leave_out(products, -infinity());
  }

  template <class T>
  void leave_out(T (&products)[count], T mark) const {
    if (step_.pattern == 0) return;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if ((bits_[half_of(i)] >> (i / 4 * 2 + i % 2) & 1) == 0) products[i] = mark;
    }
  }

  u64 dropout_key() const {
    return Config::dropout ? Dropout::key_of(*call_.dropout.seed, call_.plane(item_.sequence, step_.head)) : 0;
  }

  bool is_dropped(u64 key, int value) const {
    return Config::dropout && !call_.dropout.keeps(key, row(value), column(value));
  }

  /// By rows only.
  void store_bias_gradient(const float (&gradients)[count]) const {
    using T = typename Config::Bias;
    const MaskShape& shape = call_.mask.shape;
    if (call_.bias_gradient == nullptr) return;
    T* plane = static_cast<T*>(call_.bias_gradient) +
               i64{call_.plane(item_.sequence, step_.head)} * shape.rows * shape.columns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* to = plane + i64{row(2 * half)} * shape.columns + column(0);
      const int room = row(2 * half) < shape.rows ? shape.columns - column(0) : 0;
#pragma unroll
      for (int i = 0; i < count / 2; ++i) {
        const int place = i / 2 * 8 + i % 2;
        if (place < room) to[place] = round_to<T>(gradients[i / 2 * 4 + 2 * half + i % 2]);
      }
    }
  }

 private:
  int own(int value) const { return item_.first_token + own_token(half_of(value)); }
  int streamed(int value) const { return step_.first_token + place_of(value); }
  int row(int value) const { return by_columns ? streamed(value) : own(value); }
  int column(int value) const { return by_columns ? own(value) : streamed(value); }

  /// Past the mask's edges it reads the last row or column.
  void add_bias(float (&products)[count]) const {
    const Bias& bias = call_.bias;
    const MaskShape& shape = call_.mask.shape;
    const auto* plane = static_cast<const typename Config::Bias*>(bias.data) + item_.sequence * bias.sequence_stride +
                        step_.head * bias.head_stride;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const auto* line = plane + i64{smaller(own(i), shape.tokens(by_columns) - 1)} *
                                     (by_columns ? bias.column_stride : bias.row_stride);
      const i64 along = i64{smaller(streamed(i), shape.tokens(!by_columns) - 1)} *
                        (by_columns ? bias.row_stride : bias.column_stride);
      products[i] = products[i] * call_.scale + ptx::to_float(line[along]);
    }
  }

  const Operands& call_;
  const Item& item_;
  const Step step_;
  u32 bits_[2] = {};
};

}  // namespace kernels::masks
