#pragma once

#include "nmgen/types.hpp"

namespace nmgen {

/// How an fp32 layer may multiply.
enum class Fp32Products {
  accurate,  ///< On the tensor cores as six products in bf16, which are as accurate as fp32.
  fast,      ///< As three, which keep 16 bits of each operand.
  exact,     ///< Only on the CUDA cores.
};

constexpr Fp32Products fp32_products(bool exact, bool fast) {
  return exact ? Fp32Products::exact : fast ? Fp32Products::fast : Fp32Products::accurate;
}

/// How closely an output of some dtype can, and must, match the reference.
struct Precision {
  double ulp;         ///< The widest gap between neighbours, relative to their size.
  double subnormal;   ///< The smallest positive value.
  double norm_limit;  ///< The relative error allowed in the Frobenius norm.
};

constexpr double largest_finite(DType dtype) {
  return dtype == DType::fp32 ? 0x1.fffffep127 : dtype == DType::fp16 ? 65504 : 0x1.fep127;
}

// Linear layers have these limits in place of their dtype's.
constexpr double fp8_norm_limit = 5e-3;
constexpr double accurate_fp32_norm_limit = 1e-6;

constexpr Precision precision_of(DType dtype) {
  if (dtype == DType::fp32) return {0x1p-23, 0x1p-149, 1e-5};
  if (dtype == DType::fp16) return {0x1p-10, 0x1p-24, 5e-4};
  return {0x1p-7, 0x1p-133, 4e-3};
}

}  // namespace nmgen
