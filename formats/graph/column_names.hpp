// What the names in an edge list's header say about its columns.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nmgen {

class ColumnName {
 public:
  explicit ColumnName(std::string_view cell);

  /// In lower case, and only its letters and digits.
  const std::string& text() const { return text_; }

  bool numbers_rows() const;

  /// It numbers the rows or describes an edge, as a weight or a time does, and so holds no node's id.
  bool is_attribute() const;

  /// What goes with `word` at either end, as `user` in `SourceUserId`. Words that only mean an id are left out.
  std::optional<std::string_view> beside(std::string_view word) const;

  bool starts_with_word(std::string_view word) const { return !words_.empty() && words_[0] == word; }

 private:
  std::string text_;
  std::vector<std::string> words_;
};

using ColumnNames = std::vector<ColumnName>;

struct IdColumns {
  int source = 0;
  int target = 1;
  bool is_certain = false;  ///< The names say so in words that no other form of file would use.

  bool operator==(const IdColumns& other) const { return source == other.source && target == other.target; }
};

/// The pairs of columns with the best claim to be the source and the target. The names decide if there is just one.
std::vector<IdColumns> named_pairs(const ColumnNames& names);

bool names_a_source(const ColumnName& name);
bool names_a_target(const ColumnName& name);

}  // namespace nmgen
