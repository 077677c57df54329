#include "formats/graph_reading/edge_list_lookalikes.hpp"

#include <fmt/core.h>

#include "formats/graph_reading/fields.hpp"

namespace nmgen {

void EdgeListLookalikes::sample(const Line& line) {
  std::vector<int64_t> numbers;
  for (const std::string_view field : split_fields(line.text, tab_as_blanks(separator_of(line.text)))) {
    const std::optional<int64_t> number = whole_number(field);
    if (!number) {
      has_only_whole_numbers_ = false;
      break;
    }
    numbers.push_back(*number);
  }
  widths_.push_back(numbers.size());
  if (edges_ > 0) return;
  first_line_ = line.number;
  first_numbers_ = std::move(numbers);
}

/// As `nodes edges` or `rows columns edges`. A path that is listed backwards has the first, but with no gap in its ids.
bool EdgeListLookalikes::starts_with_counts() const {
  const std::vector<int64_t>& counts = first_numbers_;
  if (edges_ < 3 || counts.size() < 2 || counts.size() > 3 || counts.back() != edges_ - 1) return false;
  if (counts.size() == 3) return largest_later_id_ <= std::max(counts[0], counts[1]);
  return largest_later_id_ <= counts[0] && std::max(counts[0], counts[1]) > largest_later_id_ + 1;
}

std::string EdgeListLookalikes::doubt() const {
  if (starts_with_counts()) {
    return fmt::format("line {} was read as an edge, but seems to count the nodes and edges; if so, put # before it",
                       first_line_);
  }
  if (edges_ < 2 || !has_only_whole_numbers_) return {};
  const auto [narrowest, widest] = std::ranges::minmax(widths_);
  // A weight or a time may be left out, but lists of neighbours differ by more.
  const bool is_ragged = widest > narrowest + 1;
  const bool is_transposed = edges_ == 2 && narrowest > 4;
  if (!is_ragged && !is_transposed) return {};
  return fmt::format(
      "only the first two numbers of each line were read, but this seems to be {}; if so, write one "
      "edge a line",
      is_ragged ? "an adjacency list" : "a row of sources and a row of targets");
}

}  // namespace nmgen
