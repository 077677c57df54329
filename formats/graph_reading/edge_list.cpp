#include "formats/graph_reading/edge_list.hpp"

#include <algorithm>

#include "formats/graph_reading/edge_list_header.hpp"
#include "formats/graph_reading/edge_list_lookalikes.hpp"
#include "formats/graph_reading/edge_set.hpp"
#include "formats/graph_reading/fields.hpp"
#include "formats/graph_reading/plain_pair.hpp"

namespace nmgen {
namespace {

struct Edge {
  int64_t source = 0;
  int64_t target = 0;
};

/// Two tabs in a row may align columns, or enclose an empty cell. That matters only in a full table of three or more.
bool is_table_of_tabs(std::string_view first_edge) {
  const std::vector<std::string_view> cells = split_fields(first_edge, '\t');
  return cells.size() > 2 && !cells[0].empty() && !cells[1].empty();
}

Edge read_edge(const Line& line, const EdgeColumns& columns, bool tabs_make_cells) {
  if (columns.source == 0 && columns.target == 1) {
    const std::optional<PlainPair> pair = plain_pair(line.text);
    if (pair && pair->rest.find('"') == std::string_view::npos) return {pair->first, pair->second};
  }
  const char separator = separator_of(line.text);
  Fields fields(line.text, tabs_make_cells ? separator : tab_as_blanks(separator));
  Edge edge;
  for (int column = 0; column <= std::max(columns.source, columns.target); ++column) {
    const std::string_view field = fields.next();
    if (column == columns.source) edge.source = number_in_range(line, field, "source", 0, max_nodes - 1);
    if (column == columns.target) edge.target = number_in_range(line, field, "target", 0, max_nodes - 1);
  }
  if (!fields.at_end() && line.text.find('"') != std::string_view::npos) {
    while (!fields.at_end()) fields.next();
  }
  // The rest of such a cell could be taken for edges.
  if (fields.has_open_quote()) line.fail("a quote is left open; a cell cannot hold a line break");
  return edge;
}

}  // namespace

HostGraph read_edge_list(LineReader& lines, bool undirected, std::string_view name) {
  const EdgeColumns columns = read_edge_list_header(lines);
  if (lines.at_end() && !columns.passed_edge_0_1) fail("the file has no edges");
  const Line& line = lines.line();
  const bool tabs_make_cells =
      std::max(columns.source, columns.target) > 1 || (!lines.at_end() && is_table_of_tabs(line.text));

  EdgeSet edges(undirected);
  EdgeListLookalikes lookalikes;
  if (columns.passed_edge_0_1) edges.add(0, 1);
  int64_t largest_id = columns.passed_edge_0_1 ? 1 : 0;
  int64_t count = 0;
  int64_t first_id = 0;
  bool looks_like_index = columns.first_may_be_index && std::min(columns.source, columns.target) == 0;
  for (; find_edge_list_content(lines); lines.advance()) {
    if (line.text == columns.header) continue;  // Files that were joined repeat it.
    const Edge edge = read_edge(line, columns, tabs_make_cells);
    edges.add(edge.source, edge.target);
    if (columns.header.empty()) lookalikes.add(line, edge.source, edge.target);
    largest_id = std::max({largest_id, edge.source, edge.target});
    const int64_t id = columns.source == 0 ? edge.source : edge.target;
    if (count == 0) first_id = id;
    looks_like_index = looks_like_index && first_id <= 1 && id == first_id + count;
    ++count;
  }
  if (looks_like_index && count > 2) {
    fail("the first column seems to number the rows; give every column a name, and call the ids source and target");
  }
  if (const std::string doubt = lookalikes.doubt(); !doubt.empty()) warn(fmt::format("{}: {}", name, doubt));
  return std::move(edges).to_graph(largest_id + 1, largest_id + 1);
}

}  // namespace nmgen
