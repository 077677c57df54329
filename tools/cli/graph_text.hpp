// What `inspect` prints for a graph whose edges are sorted by target.
#pragma once

#include <string>

#include "formats/graph/host_graph.hpp"

namespace nmgen {

std::string graph_text(const HostGraph& graph);
std::string graph_json(const HostGraph& graph);

}  // namespace nmgen
