// Other forms of graph whose every line also reads as an edge.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "formats/graph_reading/line_reader.hpp"

namespace nmgen {

class EdgeListLookalikes {
 public:
  /// Call it with each edge of a file that has no header.
  void add(const Line& line, int64_t source, int64_t target) {
    if (edges_ < sampled_lines) sample(line);
    if (edges_++ > 0) largest_later_id_ = std::max({largest_later_id_, source, target});
  }

  /// What else the file seems to be, or nothing. It may still be an edge list, so this is only for a warning.
  std::string doubt() const;

 private:
  static constexpr int sampled_lines = 1000;

  void sample(const Line& line);
  bool starts_with_counts() const;

  int64_t edges_ = 0;
  int64_t largest_later_id_ = 0;
  int64_t first_line_ = 0;
  std::vector<int64_t> first_numbers_;
  std::vector<size_t> widths_;  ///< The whole numbers that each sampled line starts with.
  bool has_only_whole_numbers_ = true;
};

}  // namespace nmgen
