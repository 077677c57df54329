#pragma once

#include <filesystem>

namespace nmgen {

struct ReportOptions {
  std::filesystem::path database;
  std::filesystem::path output;
};

/// Writes one HTML page that loads nothing and runs no script.
void run_report(const ReportOptions& options);

}  // namespace nmgen
