// Single numbers of each format, as bits.
#pragma once

#include <algorithm>
#include <cmath>

#include "nmgen/types.hpp"
#include "numbers/codecs.cuh"
#include "support/bytes.hpp"

namespace nmgen {

using kernels::codecs::Bf16;
using kernels::codecs::E8m0;
using kernels::codecs::Fp16;
using kernels::codecs::Fp32;
using kernels::codecs::Fp4;
using kernels::codecs::Fp6;
using kernels::codecs::Fp8;
using kernels::codecs::Integer;
using kernels::codecs::is_zero;
using kernels::codecs::Nf4;
using kernels::codecs::without_negative_zero;

template <class Element>
float load_float(const std::byte* array, int64_t index) {
  return Element::to_float(load<typename Element::Bits>(array, index));
}

/// Calls `work` with an `Fp32`, `Fp16` or `Bf16`, so that its loop is compiled for each.
template <class Work>
decltype(auto) with_element(DType dtype, Work&& work) {
  if (dtype == DType::fp32) return work(Fp32{});
  if (dtype == DType::fp16) return work(Fp16{});
  return work(Bf16{});
}

}  // namespace nmgen
