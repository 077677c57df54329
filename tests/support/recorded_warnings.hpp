#pragma once

#include <string>
#include <vector>

#include "nmgen/error.hpp"

/// Collects the library's warnings while it lives.
struct RecordedWarnings {
  RecordedWarnings() {
    nmgen::set_warning_handler([this](std::string_view message) { messages.emplace_back(message); });
  }
  RecordedWarnings(const RecordedWarnings&) = delete;
  RecordedWarnings& operator=(const RecordedWarnings&) = delete;
  ~RecordedWarnings() { nmgen::set_warning_handler({}); }

  std::vector<std::string> messages;
};
