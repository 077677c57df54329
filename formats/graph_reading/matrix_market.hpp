#pragma once

#include <string_view>

#include "formats/graph_reading/line_reader.hpp"
#include "formats/host_graph.hpp"

namespace nmgen {

bool is_matrix_market_banner(std::string_view line);

/// `lines` is at the banner.
HostGraph read_matrix_market(LineReader& lines, bool undirected);

}  // namespace nmgen
