// The online softmax of products of 8-bit codes, whose scales differ from lane to lane.
//
// They stay integers while their tops are found, since one instruction takes the largest of three. Then adding the bits
// of 1.5 · 2^23 makes each a float that is larger by so much, and an exponent's offset takes that off again.
#pragma once

#include "masks/softmax.cuh"

namespace kernels::masks {

template <class Config>
class CodedSoftmax : public OnlineSoftmax<Config> {
  using Base = OnlineSoftmax<Config>;
  using Dots = int[Base::count];
  static constexpr float headroom = 8;  ///< The top weight is 256, so that small ones are not lost below fp8's range.
  static constexpr float lift = 0x1.8p23F;
  static constexpr u32 lift_bits = 0x4b400000;
  static constexpr int least_dot = -(1 << 22);
  static constexpr auto left_out = static_cast<int>(0xff800000 - lift_bits);  ///< It is lifted to -inf.

 public:
  /// For each of the lane's rows, from a lifted product to its weight's exponent.
  struct Exponents {
    float slopes[2];
    float offsets[2];
  };

  CodedSoftmax(const Operands& call, const Item& item) : Base(call, item, 1) {}

  /// `factors` take each row's products to base 2.
  Exponents raise_tops(Dots& dots, const StepScores<Config>& step, const float (&factors)[2]) {
    step.leave_out(dots, left_out);
    int largest[4] = {dots[0], dots[1], dots[2], dots[3]};
#pragma unroll
    for (int i = 4; i < Base::count; ++i) largest[i % 4] = larger(largest[i % 4], dots[i]);
    Exponents found;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int dot = larger(largest[2 * half], largest[2 * half + 1]);
      const float factor = larger(factors[half], 0x1p-126F);  // Zero would make a NaN of -inf.
      const float own_top = (lifted(dot) - lift) * factor - headroom;
      const float own_exponent = own_top - Base::raise_top(half, own_top) + headroom;
      // The offset is rounded by up to half a slope, which must not take a weight past 448. Products that are near
      // enough for a steeper one to matter differ by far less than their codes' error.
      found.slopes[half] = smaller(factor, 1.0F);
      found.offsets[half] = own_exponent - lifted(larger(dot, least_dot)) * found.slopes[half];
    }
    return found;
  }

  void weigh(const Dots& dots, const Exponents& exponents, float (&weights)[Base::count]) {
    Base::exponentiate(
        weights, [&](int i) { return lifted(dots[i]) * exponents.slopes[half_of(i)] + exponents.offsets[half_of(i)]; });
  }

 private:
  static float lifted(int dot) { return ptx::as_float(dot + lift_bits); }
};

}  // namespace kernels::masks
