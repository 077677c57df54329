#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "formats/errors.hpp"
#include "formats/progress.hpp"

struct gzFile_s;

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

}  // namespace nmgen
