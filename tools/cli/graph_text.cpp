#include "tools/cli/graph_text.hpp"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tools/cli/terminal.hpp"

namespace nmgen {
namespace {

struct Degrees {
  double mean = 0;
  int64_t largest = 0;
  int64_t empty_rows = 0;
};

/// Keeps nothing for each row: a tiny file may name a billion.
Degrees degrees_of(const HostGraph& graph) {
  Degrees degrees{.empty_rows = graph.rows};
  if (graph.rows > 0) degrees.mean = static_cast<double>(graph.edges()) / static_cast<double>(graph.rows);
  int64_t row_start = 0;
  for (int64_t edge = 0; edge < graph.edges(); ++edge) {
    if (graph.targets[edge] != graph.targets[row_start]) row_start = edge;
    if (edge == row_start) --degrees.empty_rows;
    degrees.largest = std::max(degrees.largest, edge - row_start + 1);
  }
  return degrees;
}

}  // namespace

std::string graph_text(const HostGraph& graph) {
  constexpr auto right = Table::Align::right;
  const Degrees degrees = degrees_of(graph);
  Table table({{"rows", right},
               {"columns", right},
               {"edges", right},
               {"mean degree", right},
               {"largest degree", right},
               {"empty rows", right}});
  table.add_row({std::to_string(graph.rows), std::to_string(graph.columns), std::to_string(graph.edges()),
                 fmt::format("{:.2f}", degrees.mean), std::to_string(degrees.largest),
                 std::to_string(degrees.empty_rows)});
  return table.text();
}

std::string graph_json(const HostGraph& graph) {
  const Degrees degrees = degrees_of(graph);
  const nlohmann::ordered_json json = {
      {"rows", graph.rows},          {"columns", graph.columns},          {"edges", graph.edges()},
      {"mean_degree", degrees.mean}, {"largest_degree", degrees.largest}, {"empty_rows", degrees.empty_rows}};
  return json.dump(2) + '\n';
}

}  // namespace nmgen
