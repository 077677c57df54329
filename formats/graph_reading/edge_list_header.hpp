// What stands above an edge list's first edge: titles, and a header that may say which columns hold the ids.
#pragma once

#include <string>

#include "formats/graph_reading/line_reader.hpp"

namespace nmgen {

struct EdgeColumns {
  int source = 0;
  int target = 1;
  std::string header;               ///< Its line, or empty.
  bool first_may_be_index = false;  ///< The header leaves open whether the first column only numbers the rows.
  bool passed_edge_0_1 = false;     ///< Only the line after it showed that it was no header.
};

/// Moves `lines` to the first that must be an edge, or to the end. It passes no line that could be a faulty edge.
EdgeColumns read_edge_list_header(LineReader& lines);

/// Moves on from the current line until one has content. False at the end of the file.
bool find_edge_list_content(LineReader& lines);

}  // namespace nmgen
