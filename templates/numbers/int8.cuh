// Signed integers of 8 bits.
#pragma once

#include "base.cuh"

namespace kernels {

template <int Bits>
struct SignedCodes {
  static constexpr float largest = (1 << (Bits - 1)) - 1;

  static float in_word(u32 word, int index) {
    return static_cast<float>(static_cast<int>(word << (32 - Bits * (index + 1))) >> (32 - Bits));
  }
};

template <>
struct Number<int8> : SignedCodes<8> {};

}  // namespace kernels
