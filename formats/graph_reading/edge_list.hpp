#pragma once

#include "formats/graph_reading/line_reader.hpp"
#include "formats/host_graph.hpp"

namespace nmgen {

/// Starts at the current line. `name` is the file's, for a warning.
HostGraph read_edge_list(LineReader& lines, bool undirected, std::string_view name);

}  // namespace nmgen
