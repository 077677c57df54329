#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "support/parallel.hpp"

namespace nmgen {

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
