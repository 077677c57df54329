#include "formats/graph_reading/edge_list_header.hpp"

#include <algorithm>
#include <cctype>
#include <optional>
#include <span>

#include "formats/graph_reading/fields.hpp"
#include "formats/graph_reading/matrix_market.hpp"
#include "formats/words.hpp"

namespace nmgen {
namespace {

constexpr int max_title_lines = 20;

using Names = std::vector<std::string>;
const Words source_names = {"source", "src", "from", "node1", "id1"};
const Words target_names = {"target", "tgt", "dst", "dest", "destination", "to", "node2", "id2"};
const Words index_names = {"", "index", "unnamed0", "edgeid"};

/// A line that has outlived the reader's buffer.
struct KeptLine {
  std::string text;
  int64_t number;
};

/// In lower case, and only their letters and digits.
Names names_in(std::string_view line, char separator) {
  Names names;
  for (const std::string_view field : split_fields(line, separator)) {
    std::erase_if(names.emplace_back(lower_case(field)), [](unsigned char c) { return c < 128 && !std::isalnum(c); });
  }
  return names;
}

/// The first column with one of these names, alone or as in `FromNodeId`; or -1.
int find_column(const Names& names, Words choices) {
  const auto found = std::ranges::find_if(names, [&](std::string_view name) {
    for (const std::string_view suffix : {"id", "index", "idx", "node", "vertex"}) {
      if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
    }
    return is_one_of(name, choices);
  });
  return found == names.end() ? -1 : static_cast<int>(found - names.begin());
}

std::vector<std::string_view> fields_of(std::string_view line) {
  return split_fields(line, tab_as_blanks(separator_of(line)));
}

/// pandas numbers the columns that have no names.
bool count_from_zero(std::span<const std::string_view> fields) {
  for (size_t i = 0; i < fields.size(); ++i) {
    if (fields[i] != std::to_string(i)) return false;
  }
  return fields.size() >= 2;
}

/// If `line` is beyond doubt a header.
std::optional<EdgeColumns> named_columns(std::string_view line) {
  const char separator = separator_of(line);
  const Names names = names_in(line, separator);
  const std::vector<std::string_view> fields = fields_of(line);
  if (!fields.empty() && fields[0].empty() && count_from_zero(std::span(fields).subspan(1))) {
    return EdgeColumns{1, 2, std::string(line)};
  }
  const int source = find_column(names, source_names);
  const int target = find_column(names, target_names);
  const bool is_prose = separator == blanks && std::abs(source - target) != 1;  // "Links from pages to pages"
  if (source < 0 || target < 0 || is_prose) return {};
  return EdgeColumns{source, target, std::string(line)};
}

bool starts_with_two_ids(std::string_view line) {
  const std::vector<std::string_view> fields = fields_of(line);
  return fields.size() >= 2 && whole_number(fields[0]) && whole_number(fields[1]);
}

bool could_be_faulty_id(std::string_view field) {
  const size_t start = field.find_first_not_of("+-.([");
  return (start != std::string_view::npos && std::isdigit(static_cast<unsigned char>(field[start]))) ||
         is_one_of(lower_case(field), {"na", "n/a", "#n/a", "nan", "inf", "null", "none"});
}

[[noreturn]] void refuse(const KeptLine& kept) {
  const Line line{kept.text, kept.number};
  line.fail("{} is neither a header nor an edge, which starts with two whole numbers; a comment starts with #",
            excerpt(line.text));
}

/// With no header that we know by its names, `above` must not resemble `first_edge`. The last may be a header.
EdgeColumns unnamed_columns(std::span<const KeptLine> above, std::string_view first_edge) {
  if (above.empty()) return {};
  const char separator = separator_of(first_edge);
  for (const KeptLine& line : above) {
    const bool is_last = &line == &above.back();
    std::vector<std::string_view> fields = split_fields(line.text, separator);
    const bool is_as_wide = separator != blanks && fields.size() == fields_of(first_edge).size();
    fields.resize(is_last ? 2 : 1);
    if (std::ranges::any_of(fields, could_be_faulty_id)) refuse(line);
    if (is_as_wide && !is_last) refuse(above.back());  // This one was the header.
  }

  const Line header{above.back().text, above.back().number};
  const Names names = names_in(header.text, separator);
  if (names.size() < 2) return {};
  const int first = names.size() > 2 && is_one_of(names[0], index_names) ? 1 : 0;
  const int source = find_column(names, source_names);
  const int target = find_column(names, target_names);
  const bool is_prose = names.size() > fields_of(first_edge).size();
  if (!is_prose && ((source >= 0 && source != first) || (target >= 0 && target != first + 1))) {
    header.fail("{} leaves open which columns hold the ids; name them source and target", excerpt(header.text));
  }
  return {first, first + 1, std::string(header.text), names.size() > 2 && is_one_of(names[0], {"id", "edge", "no"})};
}

bool is_indented(std::string_view line) { return line.starts_with(' ') || line.starts_with('\t'); }

/// An indented `0 1` is an edge, unless the next row is wider. Then it is from pandas, with a blank over the index.
EdgeColumns columns_after_indented_numbers(LineReader& lines) {
  const std::string numbers(lines.line().text);
  lines.advance();
  const bool is_header = find_edge_list_content(lines) && !is_indented(lines.line().text) &&
                         fields_of(lines.line().text).size() == fields_of(numbers).size() + 1;
  return is_header ? EdgeColumns{1, 2, numbers} : EdgeColumns{.passed_edge_0_1 = true};
}

}  // namespace

bool find_edge_list_content(LineReader& lines) {
  for (; !lines.at_end(); lines.advance()) {
    if (has_content(lines.line().text)) return true;
    if (is_matrix_market_banner(lines.line().text))
      lines.line().fail("only comments may precede a Matrix Market banner");
  }
  return false;
}

EdgeColumns read_edge_list_header(LineReader& lines) {
  std::vector<KeptLine> above;
  std::optional<EdgeColumns> columns;
  while (!columns && above.size() <= max_title_lines && find_edge_list_content(lines)) {
    const Line& line = lines.line();
    if (above.empty() && is_indented(line.text) && count_from_zero(fields_of(line.text))) {
      return columns_after_indented_numbers(lines);
    }
    if (starts_with_two_ids(line.text)) {
      columns = unnamed_columns(above, line.text);
    } else {
      columns = named_columns(line.text);
      above.push_back({std::string(line.text), line.number});
      lines.advance();
    }
  }
  if (!columns && !above.empty()) refuse(above[above.size() > 1 && !could_be_faulty_id(above[0].text) ? 1 : 0]);
  if (!columns || !find_edge_list_content(lines)) return {};

  // R's write.table leaves the column of row names out of its header.
  const std::string_view header = columns->header;
  if (!header.empty() && fields_of(lines.line().text).size() == split_fields(header, separator_of(header)).size() + 1) {
    columns->first_may_be_index = true;
  }
  return *columns;
}

}  // namespace nmgen
