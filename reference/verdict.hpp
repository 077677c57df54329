// How far a correct kernel's result may be from the exact one, and the verdict on a result of any operation.
#pragma once

#include <cmath>

#include "formats/numbers/number_format.hpp"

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

// Linear layers have these limits in place of their dtype's.
constexpr double fp8_norm_limit = 5e-3;
constexpr double accurate_fp32_norm_limit = 1e-6;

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

/// What one row, or several, adds to the verdict.
struct Tally {
  double error_squares = 0;
  double value_squares = 0;
  double slack_squares = 0;  ///< Of the part of each bound that is for roundings before the last.
  double noise_squares = 0;  ///< Of errors too small to blame on the kernel, however small the values are.
  int64_t wrong_column = -1;
};

template <class Bound>
Tally tally_row(std::span<const std::byte> row, DType dtype, const double* values, const Bound* bounds) {
  const Precision precision = precision_of(dtype);
  const std::vector<float> got = to_floats(row, dtype);
  Tally tally;
  for (int64_t column = 0; column < std::ssize(got); ++column) {
    const double wanted = values[column];
    const bool overflows_rightly =
        std::isinf(got[column]) &&
        std::copysign(1.0, got[column]) * wanted + bounds[column] > format_of(dtype)->largest;
    const double error = overflows_rightly ? 0 : std::abs(got[column] - wanted);
    const double slack = bounds[column] - precision.ulp * std::abs(wanted);
    const double noise = slack / 16 + precision.subnormal / 2;
    tally.error_squares += error * error;
    tally.value_squares += wanted * wanted;
    tally.slack_squares += slack * slack;
    tally.noise_squares += noise * noise;
    const bool is_right = error <= bounds[column];  // False for NaN.
    if (!is_right && tally.wrong_column < 0) tally.wrong_column = column;
  }
  return tally;
}

Tally total_of(std::span<const Tally> rows);

/// The row of the first element that is out of its bound, or -1.
int64_t first_wrong_row(std::span<const Tally> rows);

std::string describe_element(int64_t row, int64_t column, double got, double wanted, double bound);

/// Applies the limit in the Frobenius norm, unless the error `is_excused`.
Verdict judge_norm(const Tally& total, double limit, bool is_excused);

/// The right values of one result, and how far from them a kernel's may be.
struct ExpectedTensor {
  DType dtype = DType::fp32;
  int64_t row_length = 1;  ///< Of a node or an edge.
  std::vector<double> values;
  std::vector<float> bounds;

  static ExpectedTensor zeros(DType dtype, int64_t rows, int64_t row_length);

  /// `slack` is how far off the kernel may be before it rounds the value to `dtype`.
  void set(int64_t index, double value, double slack);

  /// `result` holds as many values, in `dtype`. A fault names `name`, and the row and place of a wrong value.
  Verdict compare(std::string_view name, std::span<const std::byte> result) const;
};

}  // namespace nmgen
