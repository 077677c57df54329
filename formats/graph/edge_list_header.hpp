// What stands above an edge list's first edge: titles, comments, and a header that says which columns hold the ids.
#pragma once

#include "formats/graph/column_names.hpp"
#include "formats/graph/opening.hpp"

namespace nmgen {

struct EdgeListHeader {
  Lines edges;  ///< The lines of the opening that follow it.
  IdColumns columns;
  size_t names = 0;            ///< How many columns it accounts for.
  std::string_view text = {};  ///< Its line, unless it is absent or a comment.
  bool is_konect = false;      ///< That format always has the source and the target first, and no line but edges.
};

/// It passes no line that could be a faulty edge, and refuses a header that leaves the columns open.
EdgeListHeader read_edge_list_header(const Opening& opening);

/// If a comment names the source and the target, above an edge like this one. The result has no `edges`.
std::optional<EdgeListHeader> header_in_comment(const Line& comment, const Line& edge);

}  // namespace nmgen
