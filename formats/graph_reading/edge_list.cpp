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

Edge read_edge(const Line& line, IdColumns columns, bool tabs_make_cells) {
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

HostGraph read_edge_list(LineReader& lines, Opening& opening, bool undirected) {
  opening.fill(lines);
  const EdgeListHeader header = read_edge_list_header(opening);
  const IdColumns columns = header.columns;
  const Line& first_edge = header.edges[0];
  const bool tabs_make_cells = std::max(columns.source, columns.target) > 1 || is_table_of_tabs(first_edge.text);
  EdgeListLookalikes lookalikes(header, opening.is_whole_file);

  EdgeSet edges(undirected);
  int64_t largest_id = 0;
  const auto add = [&](const Line& line) {
    if (line.text == header.text) return;  // Files that were joined repeat it.
    const auto [source, target] = read_edge(line, columns, tabs_make_cells);
    edges.add(source, target);
    lookalikes.add(columns.source < columns.target ? source : target, std::max(source, target));
    largest_id = std::max({largest_id, source, target});
  };
  const auto require_same_columns = [&](const Line& comment) {
    if (header_in_comment(comment, first_edge).value_or(header).columns == columns) return;
    comment.fail("the header {} puts the ids in other columns than the lines above it; give the whole file one order",
                 excerpt(comment.text));
  };

  std::ranges::for_each(header.edges, add);
  for (const Line& comment : opening.comments) {
    if (comment.number > first_edge.number) require_same_columns(comment);
  }
  for (const Line& line = lines.line(); !lines.at_end(); lines.advance()) {
    if (has_content(line.text)) {
      add(line);
    } else if (could_be_commented_header(line)) {
      require_same_columns(line);
    }
  }
  lookalikes.finish();
  return std::move(edges).to_graph(largest_id + 1, largest_id + 1);
}

}  // namespace nmgen
