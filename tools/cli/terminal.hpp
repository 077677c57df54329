// What the commands write with: numbers as people read them, tables, files of text, and a progress bar.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/core.h>

#include "support/files.hpp"
#include "support/parallel.hpp"

namespace nmgen {

/// As in `66.1 MB`, in powers of 1000.
inline std::string size_text(double bytes) {
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  std::string_view prefixes = "kMGTPE";
  for (bytes /= 1000; bytes >= 999.95 && prefixes.size() > 1; bytes /= 1000) prefixes.remove_prefix(1);
  return fmt::format("{:.1f} {}B", bytes, prefixes[0]);
}

inline std::string size_text(int64_t bytes) { return size_text(static_cast<double>(bytes)); }

/// As in `1 layer` and `36 layers`.
inline std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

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

inline constexpr Table::Align right = Table::Align::right;

/// The file appears whole or not at all, and never in place of `input`.
inline void write_text(const std::filesystem::path& path, std::string_view text, const std::filesystem::path& input) {
  const StagedOutput output(path, StagedOutput::Kind::file, {&input, 1});
  write_file(output.path(), text);
  output.commit();
}

/// Shows progress on stderr. On a terminal it is one line, which is redrawn and finally erased. Elsewhere it is a plain
/// line at each tenth of a stage, seconds apart, so that quick work prints nothing. For one thread at a time.
class ProgressBar {
 public:
  ProgressBar();
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  /// `detail` names what is being worked on.
  void update(std::string_view stage, int64_t done, int64_t total, std::string_view detail = {});

  /// For the library's functions. It must not outlive the bar.
  Progress callback();

  /// Erases any bar, so that other text can be printed. The next update draws it again.
  static void clear();

 private:
  using Clock = std::chrono::steady_clock;

  bool on_terminal_;
  Clock::time_point last_shown_ = Clock::now();
  std::string last_stage_;
  int64_t last_tenth_ = -1;
};

}  // namespace nmgen
