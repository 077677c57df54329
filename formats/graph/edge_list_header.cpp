#include <algorithm>
#include <cctype>

#include "formats/graph/edge_list.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

constexpr size_t max_title_lines = 20;
const Words prose_words = {"and", "are", "as", "by", "each", "for", "from", "is", "of", "the", "then", "to", "with"};

bool is_prose_word(std::string_view word) { return is_one_of(lower_case(word), prose_words); }
bool is_indented(std::string_view line) { return line.starts_with(' ') || line.starts_with('\t'); }
bool holds_id(const Cells& cells, int column) { return column < std::ssize(cells) && is_id(cells[column]); }

bool could_be_faulty_id(std::string_view field) {
  const size_t start = field.find_first_not_of("+-.([");
  return (start != field.npos && std::isdigit(static_cast<unsigned char>(field[start])) != 0) ||
         is_one_of(lower_case(field), {"na", "n/a", "#n/a", "nan", "inf", "null", "none"});
}

/// A line that may be a header, with its names lined up with the cells of the edge below it.
class Heading {
 public:
  /// `text` is the part of `line` that holds the names.
  Heading(const Line& line, std::string_view text, const Line& edge)
      : line_(line), is_comment_(!has_content(line.text)), separator_(separator_of(text)), edge_(cells_of(edge.text)) {
    cells_ = split_fields(text, separator_);
    if (cells_.size() == 1 && (is_comment_ || separator_ != separator_of(edge.text))) {
      cells_ = split_fields(cells_[0], separator_ = blanks);  // A spreadsheet pads or quotes such a line.
    }
    drop_fillers();
    // R's write.table gives its row names no name, and that of pandas' index vanishes among blanks.
    const bool is_over_index = starts_with_row_name(edge.text) || (is_indented(text) && !is_indented(edge.text));
    if (!is_comment_ && cells_.size() + 1 == edge_.size() && is_over_index) cells_.insert(cells_.begin(), "");
    for (const std::string_view cell : cells_) names_.emplace_back(cell);
  }

  size_t size() const { return names_.size(); }

  /// If it names the source and the target.
  std::optional<IdColumns> named_columns() const {
    std::vector<IdColumns> pairs = named_pairs(names_);
    if (pairs.size() > 1) std::erase_if(pairs, [&](IdColumns pair) { return holds_no_ids(pair); });
    if (pairs.empty()) return {};
    if (is_prose(pairs[0])) {
      if (contradicts_the_default(pairs[0])) refuse();
      return {};
    }
    if (pairs.size() > 1) refuse();
    return pairs[0];
  }

  /// The first two after any row numbers, provided that no other column could hold ids.
  IdColumns remaining_columns(Lines edges) const {
    const int first = static_cast<int>(std::ranges::find_if_not(names_, &ColumnName::numbers_rows) - names_.begin());
    const int count = static_cast<int>(size());
    if (first + 2 > count || names_a_target(names_[first]) || names_a_source(names_[first + 1])) refuse();
    if (first + 2 < count && (names_[first].is_attribute() || names_[first + 1].is_attribute())) refuse();
    const std::vector<bool> could_be_ids = columns_like(first, edges);
    for (int column = first + 2; column < std::min<int64_t>(count, std::ssize(could_be_ids)); ++column) {
      if (could_be_ids[column] && !names_[column].is_attribute()) refuse();
    }
    return {first, first + 1};
  }

  /// A title is one name, or has more words than there are columns.
  bool is_title() const { return size() < 2 || (separator_ == blanks && size() > edge_.size()); }

  /// For a comment that names no source and target. Mere words between blanks are too little to go by.
  bool could_name_other_columns(char edge_separator) const {
    if (size() != edge_.size() || size() <= 2) return false;
    const auto is_name = [](std::string_view cell) {
      return split_fields(cell, blanks).size() <= 2 && cell.find_first_of(":=") == cell.npos &&
             !could_be_faulty_id(cell) && !is_prose_word(cell);
    };
    if (!std::ranges::all_of(cells_, is_name)) return false;
    return (separator_ != blanks && separator_ == edge_separator) || names_[0].is_attribute() ||
           names_[1].is_attribute();
  }

 private:
  /// An arrow between blanks names no column, and nor does the gap between tabs that only align, or that after a `#`.
  void drop_fillers() {
    if (separator_ == blanks) {
      std::erase_if(cells_, [](std::string_view cell) { return !cell.empty() && ColumnName(cell).text().empty(); });
    } else if (cells_.size() - std::ranges::count(cells_, "") == edge_.size() &&
               (is_comment_ || (separator_ == '\t' && !cells_.empty() && !cells_[0].empty()))) {
      std::erase(cells_, "");
    }
  }

  /// As where nodes have both names and numbers, or `from` and `to` are dates. One faulty id does not show it.
  bool holds_no_ids(IdColumns pair) const {
    const auto holds_name = [&](int column) {
      return column < std::ssize(edge_) && !edge_[column].empty() && !could_be_faulty_id(edge_[column]);
    };
    return holds_name(pair.source) || holds_name(pair.target) ||
           (!holds_id(edge_, pair.source) && !holds_id(edge_, pair.target));
  }

  /// As in "Links from pages to pages", where the places of the words say nothing about columns.
  bool is_prose(IdColumns pair) const {
    const auto [first, last] = std::minmax(pair.source, pair.target);
    if (separator_ != blanks) {
      const auto is_phrase = [](std::string_view cell) {
        const Cells words = split_fields(cell, blanks);
        return words.size() > 2 && std::ranges::any_of(words, is_prose_word);
      };
      return is_comment_ && (last >= std::ssize(edge_) || std::ranges::any_of(cells_, is_phrase));
    }
    if (size() > edge_.size() && last != 1) return true;
    const bool has_prose_word = is_prose_word(cells_[first]) || is_prose_word(cells_[last]);
    for (int column = 0; column <= last; ++column) {
      if (cells_[column].ends_with(':')) return true;
      if (column == first || column == last) continue;
      if (is_prose_word(cells_[column]) || (column > first && has_prose_word && !names_[column].is_attribute())) {
        return true;
      }
    }
    return false;
  }

  /// Whether even prose shows that the first two columns may not be the source and the target.
  bool contradicts_the_default(IdColumns pair) const {
    if (!pair.is_certain || is_prose_word(cells_[pair.source]) || is_prose_word(cells_[pair.target])) return false;
    if (pair.target < pair.source) return true;
    return edge_.size() > 2 && pair.source > 0 && names_[pair.source - 1].is_attribute();
  }

  [[noreturn]] void refuse() const {
    line_.fail(
        "{} leaves open which columns hold the ids; in a header with a name for each column, call them source and "
        "target{}",
        excerpt(line_.text), is_comment_ ? "" : ", and put # before a title");
  }

  Line line_;
  bool is_comment_;
  char separator_;
  Cells edge_;
  Cells cells_;
  ColumnNames names_;
};

std::string_view without_marker(std::string_view comment) {
  comment.remove_prefix(std::min(comment.find_first_not_of("#%\"' "), comment.size()));
  return comment;
}

/// pandas numbers the columns that have no names, after a blank over its index. An indented `0 1` may also be an edge.
bool is_numbered_header(Lines lines) {
  const std::string_view text = lines[0].text;
  Cells cells = cells_of(text);
  if (!cells.empty() && cells[0].empty()) {
    cells.erase(cells.begin());
  } else if (!is_indented(text) || lines.size() < 2 || is_indented(lines[1].text) ||
             cells_of(lines[1].text).size() != cells.size() + 1) {
    return false;
  }
  return cells.size() >= 2 && counts_from(0, cells);
}

[[noreturn]] void refuse(const Line& line) {
  const Cells cells = cells_of(line.text);
  if (cells.size() == 1 && whole_number(cells[0])) {
    line.fail(
        "{} is a lone number; if it counts the nodes or edges, put # before it, and write an adjacency list as one "
        "edge a line",
        excerpt(line.text));
  }
  if (!cells.empty() && cells[0].ends_with(':') && whole_number(cells[0].substr(0, cells[0].size() - 1))) {
    line.fail("{} seems to be from an adjacency list; write one edge a line", excerpt(line.text));
  }
  line.fail(
      "{} is neither a header nor an edge, which starts with two whole numbers unless a header names other columns "
      "source and target; a comment starts with #",
      excerpt(line.text));
}

/// With no header that we know by its names, the lines `above` must not resemble `edge`. The last may be a header.
void require_titles(Lines above, const Line& edge) {
  const char separator = separator_of(edge.text);
  for (const Line& line : above) {
    const bool is_last = &line == &above.back();
    Cells cells = split_fields(line.text, separator);
    const bool is_as_wide = separator != blanks && cells.size() == cells_of(edge.text).size();
    cells.resize(is_last ? 2 : 1);
    if (std::ranges::any_of(cells, could_be_faulty_id) && !is_numbered_header(Lines(&line, &edge + 1))) refuse(line);
    if (is_as_wide && !is_last) refuse(above.back());  // This one was the header.
  }
}

/// The nearest comes first.
std::vector<Line> comments_above(const Line& edge, const Opening& opening) {
  std::vector<Line> comments(opening.comments.rbegin(), opening.comments.rend());
  std::erase_if(comments, [&](const Line& comment) { return comment.number > edge.number; });
  return comments;
}

std::optional<EdgeListHeader> header_in_comments(const Opening& opening, const Line& edge) {
  for (const Line& comment : comments_above(edge, opening)) {
    if (const std::optional<EdgeListHeader> header = header_in_comment(comment, edge)) return header;
  }
  return {};
}

/// KONECT opens with `% sym unweighted` or the like.
bool is_konect(const Opening& opening) {
  if (opening.comments.empty() || !opening.comments[0].text.starts_with('%')) return false;
  const Cells words = split_fields(without_marker(opening.comments[0].text), blanks);
  return !words.empty() && is_one_of(words[0], {"sym", "asym", "bip"});
}

/// For `edges` that start with two numbers, below nothing that names a source and a target.
EdgeListHeader unnamed_header(const Opening& opening, Lines above, Lines edges) {
  if (is_konect(opening) && above.empty()) return {.edges = edges, .columns = {}, .is_konect = true};
  refuse_matrix(edges, opening.is_whole_file);
  const Line& edge = edges[0];
  require_titles(above, edge);
  if (!above.empty()) {
    const Heading heading(above.back(), above.back().text, edge);
    if (!heading.is_title()) {
      if (is_numbered_header(Lines(&above.back(), &edge + 1))) refuse_transposed(edges, /*skipped_columns=*/1);
      return {edges, heading.remaining_columns(edges), heading.size(), above.back().text};
    }
  }
  if (const std::vector<Line> comments = comments_above(edge, opening); !comments.empty()) {
    const Heading heading(comments[0], without_marker(comments[0].text), edge);
    if (heading.could_name_other_columns(separator_of(edge.text))) {
      return {edges, heading.remaining_columns(edges), heading.size()};
    }
  }
  return {edges, {}};
}

[[noreturn]] void refuse_without_edges(const Opening& opening) {
  const Lines lines = opening.lines;
  for (size_t titles = 0; titles < std::min<size_t>(lines.size(), 3); ++titles) {
    refuse_matrix(lines.subspan(titles), opening.is_whole_file);
    if (titles < 2) refuse_transposed(lines.subspan(titles), /*skipped_columns=*/1);
  }
  refuse(lines[lines.size() > 1 && !could_be_faulty_id(lines[0].text) ? 1 : 0]);
}

}  // namespace

std::optional<EdgeListHeader> header_in_comment(const Line& comment, const Line& edge) {
  const auto header_in = [&](std::string_view text) -> std::optional<EdgeListHeader> {
    const Heading heading(comment, text, edge);
    const std::optional<IdColumns> columns = heading.named_columns();
    if (!columns) return {};
    return EdgeListHeader{{}, *columns, heading.size()};
  };
  const std::string_view text = without_marker(comment.text);
  // As in `# Columns: time, source, target`.
  if (const size_t colon = text.find(": "); colon < text.find_first_of(",;|\t")) {
    if (const std::optional<EdgeListHeader> header = header_in(text.substr(colon + 2))) return header;
  }
  return header_in(text);
}

EdgeListHeader read_edge_list_header(const Opening& opening) {
  const Lines lines = opening.lines;
  if (lines.empty()) fail("the file has no edges");
  for (size_t place = 0; place < std::min(lines.size(), max_title_lines + 2); ++place) {
    const Line& line = lines[place];
    const Lines rest = lines.subspan(place + 1);
    if (is_numbered_header(lines.subspan(place))) continue;
    const Cells cells = cells_of(line.text);
    const bool starts_with_numbers = cells.size() >= 2 && whole_number(cells[0]) && whole_number(cells[1]);

    if (std::ranges::count_if(cells, is_id) >= 2 || starts_with_numbers) {
      const std::optional<EdgeListHeader> header = header_in_comments(opening, line);
      if (header && (starts_with_numbers ||
                     (holds_id(cells, header->columns.source) && holds_id(cells, header->columns.target)))) {
        require_titles(lines.first(place), line);
        return {lines.subspan(place), header->columns, header->names};
      }
    }
    if (starts_with_numbers) return unnamed_header(opening, lines.first(place), lines.subspan(place));

    const Heading heading(line, line.text, rest.empty() ? line : rest[0]);
    const std::optional<IdColumns> columns = heading.named_columns();
    if (!columns) continue;
    if (rest.empty()) fail("the file has no edges");
    // A title may name them too.
    if (!Heading(rest[0], rest[0].text, rest[rest.size() > 1 ? 1 : 0]).named_columns()) {
      return {rest, *columns, heading.size(), line.text};
    }
  }
  refuse_without_edges(opening);
}

}  // namespace nmgen
