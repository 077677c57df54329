#pragma once

#include <filesystem>
#include <optional>
#include <span>

#include "formats/files.hpp"

namespace nmgen {

/// A file or folder that is written beside its destination, and appears there whole or not at all. What a
/// killed process left behind for the same destination is removed.
class StagedOutput {
 public:
  enum class Kind { file, folder };

  /// Throws if `destination` is one of `inputs`, a database, a folder with something in it, or of the other kind.
  StagedOutput(const std::filesystem::path& destination, Kind kind, std::span<const std::filesystem::path> inputs);
  ~StagedOutput();
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;

  /// Where the caller creates the file or folder.
  std::filesystem::path path() const { return staging_ / destination_.filename(); }

  void commit() const;

 private:
  std::filesystem::path destination_;
  std::filesystem::path staging_;
  std::optional<FileDescriptor> lock_;
};

}  // namespace nmgen
