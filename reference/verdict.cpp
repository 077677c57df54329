#include "reference/verdict.hpp"

#include <cmath>
#include <numeric>

#include "formats/weight/linear_spec.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// What one row, or several, adds to the verdict.
struct Tally {
  double error_squares = 0;
  double value_squares = 0;
  double slack_squares = 0;  ///< Of the part of each bound that is for roundings before the last, in the worst row.
  double noise_squares = 0;  ///< Of errors too small to blame on the kernel, however small the values are.
  int64_t wrong_column = -1;
};

/// The rows of a result, each with the number of the expected row that it should be.
struct Output {
  const ExpectedTensor& expected;
  std::span<const std::byte> bytes;
  std::span<const int> row_order;
  int64_t row_stride;

  int64_t rows() const { return std::ssize(row_order); }

  std::span<const std::byte> row(int64_t index) const {
    return bytes.subspan(index * row_stride * size_of(expected.dtype), expected.row_length * size_of(expected.dtype));
  }
};

Tally tally_row(const Output& y, int64_t row) {
  const DType dtype = y.expected.dtype;
  const Precision precision = precision_of(dtype);
  const std::vector<float> got = to_floats(y.row(row), dtype);
  const int64_t start = y.row_order[row] * y.expected.row_length;
  Tally tally;
  for (int64_t column = 0; column < std::ssize(got); ++column) {
    const double wanted = y.expected.values[start + column];
    const double bound = y.expected.bounds[start + column];
    const bool overflows_rightly =
        std::isinf(got[column]) && std::copysign(1.0, got[column]) * wanted + bound > format_of(dtype)->largest;
    const double error = overflows_rightly ? 0 : std::abs(got[column] - wanted);
    const double slack = bound - precision.ulp * std::abs(wanted);
    const double noise = slack / 16 + precision.subnormal / 2;
    tally.error_squares += error * error;
    tally.value_squares += wanted * wanted;
    tally.slack_squares += slack * slack;
    tally.noise_squares += noise * noise;
    const bool is_right = error <= bound;  // False for NaN.
    if (!is_right && tally.wrong_column < 0) tally.wrong_column = column;
  }
  return tally;
}

/// Most rows of a large y repeat an earlier one bit for bit, and cost only a comparison.
std::vector<Tally> tally_rows(const Output& y) {
  std::vector<int64_t> first_use(std::ssize(y.expected.values) / y.expected.row_length, -1);
  for (int64_t row = y.rows() - 1; row >= 0; --row) {
    const int expected_row = y.row_order[row];
    if (expected_row < 0 || expected_row >= std::ssize(first_use)) fail("the reference has no row {}", expected_row);
    first_use[expected_row] = row;
  }

  const int64_t rows_per_task = ceil_div(1 << 15, y.expected.row_length);
  std::vector<Tally> tallies(y.rows());
  parallel_runs(std::ssize(first_use), rows_per_task, [&](int64_t first, int64_t end) {
    for (const int64_t row : std::span(first_use).subspan(first, end - first)) {
      if (row >= 0) tallies[row] = tally_row(y, row);
    }
  });
  parallel_runs(y.rows(), 16 * rows_per_task, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const int64_t original = first_use[y.row_order[row]];
      if (original == row) continue;
      const bool repeats = std::memcmp(y.row(row).data(), y.row(original).data(), y.row(row).size()) == 0;
      tallies[row] = repeats ? tallies[original] : tally_row(y, row);
    }
  });
  return tallies;
}

/// Applies each element's bound, and then `limit` in the Frobenius norm unless `is_excused(total)`.
template <class Excuse>
Verdict judge(const Output& y, double limit, Excuse is_excused) {
  const std::vector<Tally> tallies = tally_rows(y);
  Tally total;
  for (const Tally& row : tallies) {
    total.error_squares += row.error_squares;
    total.value_squares += row.value_squares;
    total.noise_squares += row.noise_squares;
    total.slack_squares = std::max(total.slack_squares, row.slack_squares);
  }

  Verdict verdict;
  if (total.error_squares != 0) verdict.relative_error = std::sqrt(total.error_squares / total.value_squares);
  const auto wrong = std::ranges::find_if(tallies, [](const Tally& row) { return row.wrong_column >= 0; });
  if (wrong != tallies.end()) {
    const int64_t row = wrong - tallies.begin(), column = wrong->wrong_column;
    const int64_t index = y.row_order[row] * y.expected.row_length + column;
    verdict.fault = fmt::format("row {}, column {}: got {:.9g}, wanted {:.9g} within {:.3g}", row, column,
                                double{to_floats(y.row(row), y.expected.dtype)[column]}, y.expected.values[index],
                                y.expected.bounds[index]);
  } else if (verdict.relative_error > limit && !is_excused(total)) {
    verdict.fault = fmt::format("the relative error is {:.3g}, above the {:g} allowed", verdict.relative_error, limit);
  }
  return verdict;
}

}  // namespace

ExpectedTensor ExpectedTensor::zeros(DType dtype, int64_t rows, int64_t row_length) {
  return {dtype, row_length, std::vector<double>(rows * row_length), std::vector<float>(rows * row_length)};
}

void ExpectedTensor::set(int64_t index, double value, double slack) {
  const Precision precision = precision_of(dtype);
  values[index] = value;
  bounds[index] = static_cast<float>(precision.ulp * std::abs(value) + precision.subnormal + slack);
}

Verdict ExpectedTensor::compare(std::string_view name, std::span<const std::byte> result) const {
  if (result.size() != values.size() * size_of(dtype)) {
    fail("{} has {} bytes, which is not {} values of {}", name, result.size(), values.size(), name_of(dtype));
  }
  if (values.empty()) return {};
  std::vector<int> row_order(values.size() / row_length);
  std::iota(row_order.begin(), row_order.end(), 0);

  // Cancellation and large scores leave an error that does not shrink with the values. Over many rows it averages out
  // to their noise, but one row may rest on a few roundings that all came out badly.
  const double limit = precision_of(dtype).norm_limit;
  Verdict verdict = judge({*this, result, row_order, row_length}, limit, [&](const Tally& total) {
    return total.error_squares <= limit * limit * total.value_squares + total.noise_squares + total.slack_squares;
  });
  if (!verdict.fault.empty()) verdict.fault = fmt::format("{}: {}", name, verdict.fault);
  return verdict;
}

void Reference::append(Reference more) {
  more.values.insert(more.values.begin(), values.begin(), values.end());
  more.bounds.insert(more.bounds.begin(), bounds.begin(), bounds.end());
  *this = std::move(more);
}

Verdict compare(const Reference& reference, std::span<const int> row_order, std::span<const std::byte> y,
                int64_t row_stride) {
  const int64_t rows = std::ssize(row_order), columns = reference.row_length;
  if (rows == 0 || columns == 0) return {};
  if (row_stride < 0 || std::ssize(y) < ((rows - 1) * row_stride + columns) * size_of(reference.dtype)) {
    fail("y has {} bytes, too few for {} rows of {} that lie {} apart", y.size(), rows, columns, row_stride);
  }
  return judge({reference, y, row_order, row_stride}, reference.norm_limit, [&](const Tally& total) {
    // A handful of outputs may all have cancelled to nearly zero, which leaves their norm no measure of the rounding.
    const bool is_only_noise = rows * columns < 16 && total.error_squares <= total.noise_squares;
    // Rounded terms use most of the limit on average, so it takes more outputs to tell a fault from bad luck.
    return is_only_noise ||
           (reference.has_rounded_terms && std::min(rows * columns, std::ssize(reference.values)) < 256);
  });
}

}  // namespace nmgen
