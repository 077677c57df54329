// The scales that follow a weight's atoms. The forward product leaves them to its accumulators, but in the gradient
// they vary within a sum.
//
// A warp loads those of a step's 64 rows, two in each lane, one step before it needs them. So no product waits for
// device memory. The warp's columns lie in one block of scales.
#pragma once

#include "linear/gradient/transposed.cuh"
#include "ptx/pairs.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
class RowScales {
  using Scaling = typename Config::Weights::Scaling;
  using Pair = Vector<float, 2>;

 public:
  static constexpr bool exist = Scaling::has_row_scales || Scaling::has_group_scales;

  RowScales(const GradientArguments& call, int column, int lane)
      : call_(call),
        block_(smaller(column, Config::k - 1) / Scaling::layout().group_columns),
        lane_(lane),
        next_(load(call.first_row)) {}

  void begin_step(int first_row) {
    own_ = next_;
    next_ = load(first_row + gradient_step * Config::row_step);
  }

  /// Of the lane's first or second pair of rows in a slice.
  Pair of(int slice, int half) const {
    const auto shared = [&](float own) { return ptx::as_float(from_owner(ptx::as_bits(own), slice, half)); };
    return {shared(own_.at[0]), shared(own_.at[1])};
  }

  /// The same in one word, for powers of two.
  u32 in_bf16(int slice, int half) const {
    return from_owner(ptx::permute_bytes(ptx::as_bits(own_.at[0]), ptx::as_bits(own_.at[1]), 0x7632), slice, half);
  }

 private:
  u32 from_owner(u32 own, int slice, int half) const { return ptx::shuffle(own, 8 * slice + 4 * half + (lane_ & 3)); }

  Pair load(int first_row) const {
    const auto scale = [&](int second) {
      const int row = first_row + 2 * lane_ * Config::row_step + row_offset<Config>(0, second);
      if (!exist || row >= call_.end_row) return 0.0F;
      return Scaling::has_row_scales ? Scaling::row_scale(call_.weights, row)
                                     : Scaling::group_scale(call_.weights, row, block_);
    };
    return {scale(0), scale(1)};
  }

  const GradientArguments& call_;
  int block_;
  int lane_;
  Pair own_ = {};
  Pair next_;
};

}  // namespace kernels
