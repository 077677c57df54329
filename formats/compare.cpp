#include <algorithm>
#include <cstring>

#include "formats/errors.hpp"
#include "formats/parallel.hpp"
#include "formats/reference.hpp"
#include "formats/tally.hpp"

namespace nmgen {
namespace {

constexpr int64_t fewest_with_rounded_terms = 256;

Tally check_row(const Reference& reference, int64_t reference_row, std::span<const std::byte> bytes) {
  const int64_t start = reference_row * reference.columns;
  return tally_row(bytes, reference.dtype, &reference.values[start], &reference.bounds[start]);
}

/// The rows of y, each with the number of the reference row that it should be.
struct Output {
  std::span<const std::byte> bytes;
  std::span<const int> row_order;
  int64_t row_bytes;
  int64_t stride_bytes;

  int64_t rows() const { return std::ssize(row_order); }
  std::span<const std::byte> row(int64_t index) const { return bytes.subspan(index * stride_bytes, row_bytes); }
};

/// Most rows of a large y repeat an earlier one bit for bit, and cost only a comparison.
std::vector<Tally> check_rows(const Reference& reference, const Output& y) {
  std::vector<int64_t> first_use(std::ssize(reference.values) / reference.columns, -1);
  for (int64_t row = y.rows() - 1; row >= 0; --row) {
    const int reference_row = y.row_order[row];
    if (reference_row < 0 || reference_row >= std::ssize(first_use)) fail("the reference has no row {}", reference_row);
    first_use[reference_row] = row;
  }
  const int64_t rows_per_task = ceil_div(1 << 15, reference.columns);
  std::vector<Tally> tallies(y.rows());
  parallel_runs(std::ssize(first_use), rows_per_task, [&](int64_t first, int64_t end) {
    for (int64_t reference_row = first; reference_row < end; ++reference_row) {
      const int64_t row = first_use[reference_row];
      if (row >= 0) tallies[row] = check_row(reference, reference_row, y.row(row));
    }
  });
  parallel_runs(y.rows(), 16 * rows_per_task, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const int64_t original = first_use[y.row_order[row]];
      if (original == row) continue;
      const bool repeats = std::memcmp(y.row(row).data(), y.row(original).data(), y.row_bytes) == 0;
      tallies[row] = repeats ? tallies[original] : check_row(reference, y.row_order[row], y.row(row));
    }
  });
  return tallies;
}

}  // namespace

Verdict compare(const Reference& reference, std::span<const int> row_order, std::span<const std::byte> y,
                int64_t row_stride) {
  if (row_order.empty() || reference.columns == 0) return {};
  const int element_bytes = size_of(reference.dtype);
  const Output output{y, row_order, reference.columns * element_bytes, row_stride * element_bytes};
  if (row_stride < 0 || std::ssize(y) < (output.rows() - 1) * output.stride_bytes + output.row_bytes) {
    fail("y has {} bytes, too few for {} rows of {} that lie {} apart", y.size(), output.rows(), reference.columns,
         row_stride);
  }

  const std::vector<Tally> tallies = check_rows(reference, output);
  const Tally total = total_of(tallies);
  // A handful of outputs may all have cancelled to nearly zero, which leaves their norm no measure of the rounding.
  const int64_t outputs = output.rows() * reference.columns;
  const bool is_only_noise = outputs < 16 && total.error_squares <= total.noise_squares;
  // Rounded terms use most of the limit on average, so it takes more outputs to tell a fault from bad luck.
  const bool are_too_few =
      reference.has_rounded_terms && std::min(outputs, std::ssize(reference.values)) < fewest_with_rounded_terms;
  Verdict verdict = judge_norm(total, reference.norm_limit, is_only_noise || are_too_few);
  if (const int64_t row = first_wrong_row(tallies); row >= 0) {
    const int64_t column = tallies[row].wrong_column;
    const int64_t index = row_order[row] * reference.columns + column;
    verdict.fault = describe_element(row, column, to_floats(output.row(row), reference.dtype)[column],
                                     reference.values[index], reference.bounds[index]);
  }
  return verdict;
}

}  // namespace nmgen
