#include "formats/graph_reading/matrix_market.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/graph_reading/edge_set.hpp"
#include "formats/graph_reading/fields.hpp"
#include "formats/graph_reading/plain_pair.hpp"
#include "formats/words.hpp"

namespace nmgen {
namespace {

struct Banner {
  int values_per_entry = 0;
  bool is_mirrored = false;  ///< Only one triangle is stored.
};

Banner read_banner(const Line& line) {
  std::string text = lower_case(line.text);
  std::ranges::replace_if(
      text, [](char letter) { return letter == ',' || letter == ';' || letter == '%'; }, ' ');
  const std::vector<std::string_view> words = split_fields(text, blanks);
  if (words.size() < 5) {
    line.fail("the banner is incomplete; it should be like '%%MatrixMarket matrix coordinate real general'");
  }
  const auto choose = [&](int word, std::string_view name, std::vector<std::string_view> choices) {
    if (std::ranges::count(choices, words[word]) == 0) {
      line.fail("the Matrix Market {} {} is not read, only {}", name, excerpt(words[word]), fmt::join(choices, ", "));
    }
    return words[word];
  };
  choose(1, "object", {"matrix"});
  if (words[2] == "array") line.fail("this is a dense Matrix Market array; save it in the coordinate form");
  choose(2, "form", {"coordinate"});
  const std::string_view field =
      choose(3, "field", {"pattern", "integer", "unsigned-integer", "real", "double", "complex"});
  const std::string_view symmetry = choose(4, "symmetry", {"general", "symmetric", "skew-symmetric", "hermitian"});
  return {field == "pattern" ? 0 : (field == "complex" ? 2 : 1), symmetry != "general"};
}

/// Values go unused, so any spelling will do that starts as a number does, as `1,5` and `1D+00`.
void check_value(const Line& line, std::string_view field) {
  if (field.empty())
    line.fail("a value is missing from {}, though the banner does not say 'pattern'", excerpt(line.text));
  const char* start = field.data() + (field[0] == '+' ? 1 : 0);
  double value = 0;
  if (std::from_chars(start, field.data() + field.size(), value).ec == std::errc::invalid_argument) {
    line.fail("the value is {}, which is not a number", excerpt(field));
  }
}

Fields fields_of(const Line& line) { return {line.text, tab_as_blanks(separator_of(line.text))}; }

struct Entry {
  int64_t row;  ///< From 1, as the column is.
  int64_t column;
  Fields values;
};

Entry read_entry(const Line& line, int64_t rows, int64_t columns) {
  const std::optional<PlainPair> pair = plain_pair(line.text);
  if (pair && pair->first >= 1 && pair->first <= rows && pair->second >= 1 && pair->second <= columns) {
    return {pair->first, pair->second, {pair->rest, tab_as_blanks(pair->separator)}};
  }
  Fields fields = fields_of(line);
  const int64_t row = number_in_range(line, fields.next(), "row", 1, rows);
  const int64_t column = number_in_range(line, fields.next(), "column", 1, columns);
  return {row, column, fields};
}

bool advance_to_content(LineReader& lines) {
  while (lines.advance()) {
    if (has_content(lines.line().text)) return true;
  }
  return false;
}

}  // namespace

bool is_matrix_market_banner(std::string_view line) {
  constexpr std::string_view name = "matrixmarket";
  const size_t start = line.find_first_not_of("% \t\"");
  return start != std::string_view::npos && lower_case(line.substr(start, name.size())) == name;
}

HostGraph read_matrix_market(LineReader& lines, bool undirected) {
  const Line& line = lines.line();
  const Banner banner = read_banner(line);
  if (!advance_to_content(lines)) fail("the file ends before the line that gives its rows, columns and entries");
  Fields sizes = fields_of(line);
  const int64_t rows = number_in_range(line, sizes.next(), "number of rows", 0, max_nodes);
  const int64_t columns = number_in_range(line, sizes.next(), "number of columns", 0, max_nodes);
  const int64_t entries = number_in_range(line, sizes.next(), "number of entries", 0, max_edges);
  const int64_t sizes_line = line.number;
  if (rows != columns && (banner.is_mirrored || undirected)) {
    line.fail("the matrix is {}x{}, and only a square one can be {}", rows, columns,
              banner.is_mirrored ? "symmetric, as the banner says" : "made undirected");
  }

  EdgeSet edges(banner.is_mirrored || undirected);
  for (int64_t entry = 0; entry < entries; ++entry) {
    if (!advance_to_content(lines)) {
      fail("line {} declares {} entries, but the file ends after {}; it may be cut off", sizes_line, entries, entry);
    }
    auto [row, column, values] = read_entry(line, rows, columns);
    for (int value = 0; value < banner.values_per_entry; ++value) check_value(line, values.next());
    edges.add(column - 1, row - 1);
  }
  if (advance_to_content(lines))
    line.fail("there are more entries than the {} that line {} declares", entries, sizes_line);
  return std::move(edges).to_graph(rows, columns);
}

}  // namespace nmgen
