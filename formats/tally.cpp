#include "formats/tally.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace nmgen {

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

}  // namespace nmgen
