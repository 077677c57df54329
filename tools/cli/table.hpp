#pragma once

#include <string>
#include <vector>

namespace nmgen {

/// Text in aligned columns, under a line of titles.
class Table {
 public:
  enum class Align { left, right };

  struct Column {
    std::string title;
    Align align = Align::left;
  };

  explicit Table(std::vector<Column> columns);

  /// Cells that are missing at the end are blank.
  void add_row(std::vector<std::string> cells);

  std::string text() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace nmgen
