#include "reference/verdict.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// A term below fp32's normal range may be flushed to zero, and only then be multiplied by large operands.
constexpr double underflow_slack = 0x1p-80;

/// Cancellation and large scores leave an error that does not shrink with the values. Over many rows it averages out
/// to their noise, but one row may rest on a few roundings that all came out badly.
bool is_only_rounding(const Tally& total, std::span<const Tally> rows, DType dtype) {
  const double limit = precision_of(dtype).norm_limit;
  const double worst_row = std::ranges::max(rows, {}, &Tally::slack_squares).slack_squares;
  return total.error_squares <= limit * limit * total.value_squares + total.noise_squares + worst_row;
}

}  // namespace

Tally total_of(std::span<const Tally> rows) {
  Tally total;
  for (const Tally& row : rows) {
    total.error_squares += row.error_squares;
    total.value_squares += row.value_squares;
    total.slack_squares += row.slack_squares;
    total.noise_squares += row.noise_squares;
  }
  return total;
}

int64_t first_wrong_row(std::span<const Tally> rows) {
  const auto wrong = std::ranges::find_if(rows, [](const Tally& row) { return row.wrong_column >= 0; });
  return wrong == rows.end() ? -1 : wrong - rows.begin();
}

std::string describe_element(int64_t row, int64_t column, double got, double wanted, double bound) {
  return fmt::format("row {}, column {}: got {:.9g}, wanted {:.9g} within {:.3g}", row, column, got, wanted, bound);
}

Verdict judge_norm(const Tally& total, double limit, bool is_excused) {
  Verdict verdict;
  if (total.error_squares != 0) verdict.relative_error = std::sqrt(total.error_squares / total.value_squares);
  if (verdict.relative_error > limit && !is_excused) {
    verdict.fault = fmt::format("the relative error is {:.3g}, above the {:g} allowed", verdict.relative_error, limit);
  }
  return verdict;
}

ExpectedTensor ExpectedTensor::zeros(DType dtype, int64_t rows, int64_t row_length) {
  return {dtype, row_length, std::vector<double>(rows * row_length), std::vector<float>(rows * row_length)};
}

void ExpectedTensor::set(int64_t index, double value, double slack) {
  const Precision precision = precision_of(dtype);
  values[index] = value;
  bounds[index] = static_cast<float>(precision.ulp * std::abs(value) + precision.subnormal + underflow_slack + slack);
}

Verdict ExpectedTensor::compare(std::string_view name, std::span<const std::byte> result) const {
  if (result.size() != values.size() * size_of(dtype)) {
    fail("{} has {} bytes, which is not {} values of {}", name, result.size(), values.size(), name_of(dtype));
  }
  if (values.empty()) return {};
  const int64_t row_bytes = row_length * size_of(dtype);
  const auto result_row = [&](int64_t row) { return result.subspan(row * row_bytes, row_bytes); };
  std::vector<Tally> tallies(values.size() / row_length);
  parallel_runs(std::ssize(tallies), ceil_div(1 << 15, row_length), [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      tallies[row] = tally_row(result_row(row), dtype, &values[row * row_length], &bounds[row * row_length]);
    }
  });

  const Tally total = total_of(tallies);
  Verdict verdict = judge_norm(total, precision_of(dtype).norm_limit, is_only_rounding(total, tallies, dtype));
  if (const int64_t row = first_wrong_row(tallies); row >= 0) {
    const int64_t column = tallies[row].wrong_column;
    const int64_t index = row * row_length + column;
    verdict.fault =
        describe_element(row, column, to_floats(result_row(row), dtype)[column], values[index], bounds[index]);
  }
  if (!verdict.fault.empty()) verdict.fault = fmt::format("{}: {}", name, verdict.fault);
  return verdict;
}

}  // namespace nmgen
