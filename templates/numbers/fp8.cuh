// E4M3.
#pragma once

#include "ptx/numbers.cuh"

namespace kernels {

template <>
struct Number<fp8> {
  static constexpr float largest = 448;

  static float in_word(u32 word, int index) { return ptx::to_float(fp8{static_cast<u8>(word >> 8 * index)}); }
};

}  // namespace kernels
