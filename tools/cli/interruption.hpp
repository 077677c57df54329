#pragma once

#include <array>
#include <csignal>

#include "support/parallel.hpp"

namespace nmgen {

/// While it lives, Ctrl-C, a hang-up or SIGTERM makes work stop at its next report of progress, with an exception, so
/// that it removes what it has written. Its destructor then ends the process by that signal. A second one of the same
/// kind ends it at once.
class DeferredInterruption {
 public:
  DeferredInterruption();
  ~DeferredInterruption();
  DeferredInterruption(const DeferredInterruption&) = delete;
  DeferredInterruption& operator=(const DeferredInterruption&) = delete;

  /// `progress`, which first throws if a signal has come.
  static Progress watching(Progress progress);

 private:
  static constexpr std::array signals = {SIGINT, SIGTERM, SIGHUP, SIGXFSZ};

  std::array<struct sigaction, signals.size()> previous_{};
};

}  // namespace nmgen
