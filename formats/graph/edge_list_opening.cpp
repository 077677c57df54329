#include <algorithm>
#include <cctype>

#include "formats/graph/edge_list.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

constexpr size_t most_lines = 1000;
constexpr size_t most_bytes = 2 << 20;
constexpr size_t longest_commented_header = 4096;

}  // namespace

void Opening::fill(LineReader& reader) {
  for (size_t bytes = 0; !reader.at_end() && lines.size() < most_lines && bytes < most_bytes; reader.advance()) {
    const Line& line = reader.line();
    if (has_content(line.text)) {
      lines.push_back({texts_.emplace_back(line.text), line.number});
      bytes += line.text.size();
    } else {
      keep_comment(line);
    }
  }
  is_whole_file = reader.at_end();
}

void Opening::keep_comment(const Line& line) {
  if (!could_be_commented_header(line)) return;
  if (comments.size() == most_lines) {
    if (!lines.empty()) return;  // A header is likelier to be above the edges than among them.
    comments.pop_front();
    comment_texts_.pop_front();
  }
  comments.push_back({comment_texts_.emplace_back(line.text), line.number});
}

bool is_matrix_market_banner(std::string_view line) {
  constexpr std::string_view name = "matrixmarket";
  const size_t start = line.find_first_not_of("% \t\"");
  return start != std::string_view::npos && lower_case(line.substr(start, name.size())) == name;
}

bool could_be_commented_header(const Line& line) {
  if (is_matrix_market_banner(line.text)) line.fail("only comments may precede a Matrix Market banner");
  return line.text.size() <= longest_commented_header &&
         std::ranges::any_of(line.text, [](unsigned char letter) { return std::isalpha(letter) != 0; });
}

bool is_table_of_tabs(std::string_view line) {
  const Cells cells = split_fields(line, '\t');
  return cells.size() > 2 && !cells[0].empty() && !cells[1].empty();
}

Cells cells_of(std::string_view line) {
  const char separator = separator_of(line);
  return split_fields(line, separator == '\t' && !is_table_of_tabs(line) ? blanks : separator);
}

bool is_id(std::string_view cell) {
  const std::optional<int64_t> number = whole_number(cell);
  return number && *number >= 0 && *number < max_nodes;
}

bool counts_from(size_t first, const Cells& cells) {
  return std::ranges::all_of(cells, [&](std::string_view cell) { return cell == std::to_string(first++); });
}

std::vector<bool> columns_like(size_t column, Lines lines) {
  const auto has_point = [](std::string_view cell) { return cell.find('.') != std::string_view::npos; };
  std::vector<size_t> counts;
  for (const Line& line : lines) {
    const Cells cells = cells_of(line.text);
    counts.resize(std::max(counts.size(), cells.size()));
    if (column >= cells.size()) continue;
    for (size_t i = 0; i < cells.size(); ++i) {
      if (is_id(cells[i]) && has_point(cells[i]) == has_point(cells[column])) ++counts[i];
    }
  }
  std::vector<bool> are_alike(counts.size());
  for (size_t i = 0; i < counts.size(); ++i) are_alike[i] = 2 * counts[i] > lines.size();
  return are_alike;
}

bool starts_with_row_name(std::string_view line) {
  const Cells cells = cells_of(line);
  if (!line.starts_with('"') || cells.size() < 3) return false;
  return std::any_of(cells.begin() + 1, cells.end(),
                     [&](std::string_view cell) { return is_id(cell) && line[cell.data() - line.data() - 1] != '"'; });
}

}  // namespace nmgen
