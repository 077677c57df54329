#pragma once

#include <filesystem>
#include <vector>

namespace nmgen {

/// As `database_path`, but throws where there is none: unlike the runtime, a command cannot do without it.
std::filesystem::path required_database_path(const std::filesystem::path& chosen);

/// As `database_path`, but throws if a file is there that is not a database of ours.
std::filesystem::path checked_database_path(const std::filesystem::path& chosen);

struct DatabaseListOptions {
  std::filesystem::path database;
  bool json = false;
};

/// Throws if `output` is the text of `db export`. A database itself is safe from every `StagedOutput`.
void refuse_to_replace_results(const std::filesystem::path& output);

void run_database_list(const DatabaseListOptions& options);

struct DatabaseMergeOptions {
  std::filesystem::path database;
  std::vector<std::filesystem::path> sources;  ///< Databases, or text from `db export`.
};

void run_database_merge(const DatabaseMergeOptions& options);

struct DatabaseExportOptions {
  std::filesystem::path database;
  std::filesystem::path output;  ///< Empty for stdout.
  bool winners = false;
};

void run_database_export(const DatabaseExportOptions& options);

struct DatabaseCheckOptions {
  std::filesystem::path database;
};

void run_database_check(const DatabaseCheckOptions& options);

struct DatabasePruneOptions {
  std::filesystem::path database;
  bool crashed = false;
};

void run_database_prune(const DatabasePruneOptions& options);

}  // namespace nmgen
