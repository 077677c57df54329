// Rounds a token to 8-bit codes, with the arithmetic of compress/activations.hpp.
#pragma once

#include "linear/staging/x_row.cuh"
#include "numbers/fp8.cuh"
#include "numbers/int8.cuh"

namespace kernels {

using CodePiece = Vector<u32, piece_columns / 4>;

template <class Code, bool IsStatic>
class TokenRounder {
 public:
  /// `largest` is the token's, as `magnitude_bits`.
  explicit TokenRounder(u32 largest, float static_scale = 0)
      : is_finite_(largest < infinity_bits),
        scale_(IsStatic ? static_scale : ptx::exact_divide(ptx::as_float(largest), Number<Code>::largest)),
        inverse_(inverse_of_scale(scale_)) {}

  /// Codes cannot carry an infinity or a NaN to y, so the scale does. That is why a static one is written too.
  float scale() const { return is_finite_ ? scale_ : ptx::as_float(~0U); }

  template <class Values>
  CodePiece codes(Values value) const {
    CodePiece piece = {};
#pragma unroll
    for (int i = 0; i < piece_columns; i += 2)
      piece.at[i / 4] |= pair(value(i) * inverse_, value(i + 1) * inverse_) << 8 * (i % 4);
    return piece;
  }

 private:
  /// Two codes in the low 16 bits, each rounded to nearest even, and saturated.
  static u32 pair(float low, float high) {
    if constexpr (is_same<Code, fp8>) {
      return ptx::round_to_fp8_pair(low, high);
    } else {
      const auto code = [](float value) {
        // Only a static scale can be too small, and the clamp is a third of the arithmetic.
        if (IsStatic) value = smaller(ptx::larger(value, -Number<int8>::largest), Number<int8>::largest);
        return static_cast<u32>(ptx::round_to_int(value)) & 0xff;
      };
      return code(low) | code(high) << 8;
    }
  }

  bool is_finite_;
  float scale_;
  float inverse_;
};

}  // namespace kernels
