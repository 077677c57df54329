#include <stdexcept>

#include "formats/graph/graph_file.hpp"
#include "tests/fuzz/target.hpp"

void try_input(const std::string& input, const std::filesystem::path& scratch) {
  put_file(scratch / "graph", input);
  if (!nmgen::is_graph_file(scratch / "graph")) return;
  const nmgen::HostGraph graph = nmgen::read_graph(scratch / "graph", /*undirected=*/input.size() % 2 == 0, {});
  for (size_t edge = 0; edge < graph.sources.size(); ++edge) {
    const auto is_below = [](int64_t id, int64_t count) { return id >= 0 && id < count; };
    if (!is_below(graph.sources[edge], graph.columns) || !is_below(graph.targets[edge], graph.rows)) {
      throw std::logic_error("an edge lies outside its graph");
    }
  }
}
