// The cells of a line in a table of numbers, however it was saved.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/graph_reading/line_reader.hpp"

namespace nmgen {

/// As a separator, any run of spaces and tabs.
constexpr char blanks = ' ';

/// For where tabs may only align the columns, so that two in a row enclose no empty field.
constexpr char tab_as_blanks(char separator) { return separator == '\t' ? blanks : separator; }

/// A line has only one separator, so that the commas of `1,0;2,0` or `1 2,345` are never taken for one.
char separator_of(std::string_view line);

/// Gives a line's fields in turn, without the blanks and quotes around them.
class Fields {
 public:
  Fields(std::string_view line, char separator) : rest_(line), separator_(separator) {}

  /// Empty once there are no more.
  std::string_view next();

  bool at_end() const { return rest_.empty(); }
  bool has_open_quote() const { return has_open_quote_; }

 private:
  std::string_view rest_;
  char separator_;
  bool has_open_quote_ = false;
};

/// Leaves out the empty ones at the end.
std::vector<std::string_view> split_fields(std::string_view line, char separator);

/// False for a comment, and for a line of nothing but blanks, separators and quotes.
bool has_content(std::string_view line);

/// Reads `7`, and also `7.0` or `7e+00`. It saturates at 10^18.
std::optional<int64_t> whole_number(std::string_view field);

/// The same, for a field of `line` that must be from `first` to `last`. `name` says what it is.
int64_t number_in_range(const Line& line, std::string_view field, std::string_view name, int64_t first, int64_t last);

/// In quotes, short and printable.
std::string excerpt(std::string_view text);

}  // namespace nmgen
