// How far a correct kernel's result may be from the exact one, and the verdict on a result of any operation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "nmgen/types.hpp"

namespace nmgen {

struct Verdict {
  double relative_error = 0;  ///< In the Frobenius norm.
  std::string fault;          ///< Empty when the result is right.
};

/// How closely an output of some dtype can, and must, match the reference.
struct Precision {
  double ulp;         ///< The widest gap between neighbours, relative to their size.
  double subnormal;   ///< The smallest positive value.
  double norm_limit;  ///< The relative error allowed in the Frobenius norm.
};

constexpr Precision precision_of(DType dtype) {
  if (dtype == DType::fp32) return {0x1p-23, 0x1p-149, 1e-5};
  if (dtype == DType::fp16) return {0x1p-10, 0x1p-24, 5e-4};
  return {0x1p-7, 0x1p-133, 4e-3};
}

/// An exact value, and how far a correct kernel's may be from it before it is rounded to the output's dtype.
struct Estimate {
  double value = 0;
  double slack = 0;
};

inline Estimate operator*(const Estimate& a, const Estimate& b) {
  return {a.value * b.value, std::abs(a.value) * b.slack + std::abs(b.value) * a.slack + a.slack * b.slack};
}

inline Estimate scaled(const Estimate& estimate, double factor) {
  return {estimate.value * factor, estimate.slack * std::abs(factor)};
}

/// The right values of one result, and how far from them a kernel's may be.
struct ExpectedTensor {
  DType dtype = DType::fp32;
  int64_t row_length = 1;  ///< Of a token, a node or an edge.
  std::vector<double> values;
  std::vector<float> bounds;

  static ExpectedTensor zeros(DType dtype, int64_t rows, int64_t row_length);

  /// `slack` is how far off the kernel may be before it rounds the value to `dtype`.
  void set(int64_t index, double value, double slack);

  /// `result` holds as many values, in `dtype`. A fault names `name`, and the row and place of a wrong value.
  Verdict compare(std::string_view name, std::span<const std::byte> result) const;
};

/// The outputs of a linear layer for a few rows of x, which a batch of any size repeats.
struct Reference : ExpectedTensor {
  double norm_limit = 0;           ///< The relative error allowed in the Frobenius norm.
  bool has_rounded_terms = false;  ///< An output's error then follows the size of its terms, and not its own.

  /// Adds the rows of another of the same kind of layer.
  void append(Reference more);
};

/// Checks `y`, whose rows lie `row_stride` elements apart, and whose row i should be the reference's `row_order[i]`.
Verdict compare(const Reference& reference, std::span<const int> row_order, std::span<const std::byte> y,
                int64_t row_stride);

}  // namespace nmgen
