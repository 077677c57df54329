// The lines of a text file, and the cells of a line in a table of numbers, however it was saved.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/errors.hpp"
#include "support/parallel.hpp"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's.

namespace nmgen {

struct Line {
  std::string_view text;  ///< Without its end.
  int64_t number = 0;     ///< From 1.

  template <class... Arguments>
  [[noreturn]] void fail(fmt::format_string<Arguments...> message, Arguments&&... arguments) const {
    nmgen::fail("line {}: {}", number, fmt::format(message, std::forward<Arguments>(arguments)...));
  }
};

/// The lines of a text file, plain or gzipped, whether they end in LF, CRLF or CR. Only the constructor's errors name
/// the file.
class LineReader {
 public:
  static constexpr int64_t max_line_bytes = 1 << 20;

  /// Graphs shrink some tenfold, and gzip can reach a thousandfold. A ratio shows that early, as no total could.
  static constexpr int64_t max_expansion = 200;
  static constexpr int64_t bytes_at_any_expansion = 16 << 20;

  LineReader(const std::filesystem::path& path, Progress progress);

  /// Moves to the next line, if there is one. The text of the one before it is then gone.
  bool advance();

  const Line& line() const { return line_; }
  bool at_end() const { return at_end_; }

 private:
  /// Keeps what is unread, and adds to it. False if the file has no more.
  bool refill();

  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  int64_t file_bytes_ = 0;
  Progress progress_;
  std::vector<char> buffer_;
  char* unread_;
  char* end_;  ///< Holds a zero, which stops the search for a line's end.
  Line line_;
  bool after_carriage_return_ = false;
  bool at_end_ = false;
};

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

/// A short cut for nearly every line of a large graph file, several times as fast as `Fields`.
struct PlainPair {
  int32_t first = 0;
  int32_t second = 0;
  char separator = 0;
  std::string_view rest;  ///< The further fields.
};

/// For a line that starts with two fields of up to nine digits and nothing else. `Fields` would read the same.
inline std::optional<PlainPair> plain_pair(std::string_view line) {
  size_t place = 0;
  const auto take_digits = [&](int32_t& number) {
    const size_t start = place;
    uint32_t sum = 0;
    for (; place < line.size() && line[place] >= '0' && line[place] <= '9'; ++place) sum = sum * 10 + line[place] - '0';
    number = static_cast<int32_t>(sum);
    return place > start && place - start <= 9;
  };
  PlainPair pair;
  if (!take_digits(pair.first) || place + 1 >= line.size()) return {};
  pair.separator = line[place++];
  if (pair.separator != ' ' && pair.separator != '\t' && pair.separator != ',' && pair.separator != ';') return {};
  if (line[place] == ' ') ++place;
  if (!take_digits(pair.second)) return {};
  if (place < line.size() && line[place++] != pair.separator) return {};
  pair.rest = line.substr(place);
  return pair;
}

}  // namespace nmgen
