// The first lines of an edge list, kept so that its header and form can be judged before any edge is read.
#pragma once

#include <deque>
#include <span>

#include "formats/graph/lines.hpp"

namespace nmgen {

using Cells = std::vector<std::string_view>;
using Lines = std::span<const Line>;

struct Opening {
  /// Keeps lines from the current one on, and leaves `reader` at the first that it did not keep.
  void fill(LineReader& reader);

  void keep_comment(const Line& line);

  std::vector<Line> lines;    ///< Those with content.
  std::deque<Line> comments;  ///< Those that could be a header.
  bool is_whole_file = false;

 private:
  std::deque<std::string> texts_;
  std::deque<std::string> comment_texts_;
};

bool is_matrix_market_banner(std::string_view line);

/// Whether a line with no content could be a header. It refuses a Matrix Market banner.
bool could_be_commented_header(const Line& line);

/// Two tabs in a row may align columns, or enclose an empty cell. That matters only in a full table of three or more.
bool is_table_of_tabs(std::string_view line);

Cells cells_of(std::string_view line);

/// Whether a cell holds a number that a node could have.
bool is_id(std::string_view cell);

/// Whether the cells are `first`, `first` + 1, and so on.
bool counts_from(size_t first, const Cells& cells);

/// For each column, whether most of its cells are ids, spelt like those of `column`: with a decimal point or without.
std::vector<bool> columns_like(size_t column, Lines lines);

/// R quotes its row names, and no numbers.
bool starts_with_row_name(std::string_view line);

}  // namespace nmgen
