// Other forms of graph whose every line also reads as an edge. Each is refused, with the header that would settle it.
#pragma once

#include <algorithm>

#include "formats/graph/edge_list_header.hpp"

namespace nmgen {

/// With or without labels for its rows and columns.
void refuse_matrix(Lines lines, bool is_whole_file);

/// An edge_index, saved as it is: a row of sources and a row of targets.
void refuse_transposed(Lines lines, size_t skipped_columns);

/// The forms that a header does not rule out. Some show only once all the lines are counted.
class EdgeListLookalikes {
 public:
  EdgeListLookalikes(const EdgeListHeader& header, bool is_whole_file);

  /// Call it for each edge, with the id that comes first on its line and the larger of the two.
  void add(int64_t first, int64_t larger) {
    if (count_++ > 0) largest_later_id_ = std::max(largest_later_id_, larger);
    first_ids_rise_ = first_ids_rise_ && first > largest_first_id_;
    smallest_first_id_ = std::min(smallest_first_id_, first);
    largest_first_id_ = std::max(largest_first_id_, first);
  }

  void finish() const;

 private:
  bool starts_with_counts() const;
  bool starts_with_column_numbers() const;
  bool has_row_numbers() const;
  void refuse_adjacency_list() const;

  EdgeListHeader header_;
  std::vector<Cells> rows_;
  bool has_unnamed_columns_;

  int64_t count_ = 0;
  int64_t largest_later_id_ = 0;
  int64_t smallest_first_id_ = INT64_MAX;
  int64_t largest_first_id_ = -1;
  bool first_ids_rise_ = true;
};

}  // namespace nmgen
