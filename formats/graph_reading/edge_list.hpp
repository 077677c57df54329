#pragma once

#include "formats/graph_reading/opening.hpp"
#include "formats/host_graph.hpp"

namespace nmgen {

/// Starts at the current line. `opening` has the comments above it.
HostGraph read_edge_list(LineReader& lines, Opening& opening, bool undirected);

}  // namespace nmgen
