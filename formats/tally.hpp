// The sums behind a verdict, for the results of any operation.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/dtype.hpp"
#include "formats/precision.hpp"
#include "formats/reference.hpp"

namespace nmgen {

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
        std::isinf(got[column]) && std::copysign(1.0, got[column]) * wanted + bounds[column] > largest_finite(dtype);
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

}  // namespace nmgen
