#pragma once

#include "formats/host_graph.hpp"
#include "formats/line_reader.hpp"

namespace nmgen {

/// Starts at the current line.
HostGraph read_edge_list(LineReader& lines, bool undirected);

}  // namespace nmgen
