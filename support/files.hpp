// Files that are mapped or written, and outputs that appear whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

namespace nmgen {

class FileDescriptor {
 public:
  /// `flags` are those of open(2).
  FileDescriptor(const std::filesystem::path& path, int flags);
  ~FileDescriptor();
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

/// A whole file, read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return {start_, size_}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(start_), size_}; }

  /// Takes `part` of `bytes()` out of the process's resident memory. It can still be read.
  void release(std::span<const std::byte> part) const;

 private:
  std::byte* start_ = nullptr;
  size_t size_ = 0;
};

/// A new file, which several threads may write at once.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  void write(int64_t offset, std::span<const std::byte> bytes) const;

  /// Call it after the last write. A network folder may report a full disk or a quota only now.
  void finish() const;

 private:
  std::filesystem::path path_;
  FileDescriptor descriptor_;
};

/// Makes a new file.
void write_file(const std::filesystem::path& path, std::string_view text);

/// Takes from `copy`, a file or a folder, whatever would let in someone whom `source` keeps out.
void restrict_like(const std::filesystem::path& copy, const std::filesystem::path& source);

/// Whether the name is that of a JSON file, as a model's config has.
bool is_config(const std::filesystem::path& path);

/// Says what the standard library could not do, as an `Error`.
[[noreturn]] void fail_on(const std::filesystem::filesystem_error& error);

/// Whether it is a folder with nothing in it but a new file system's `lost+found`, or what a killed output left.
bool is_vacant(const std::filesystem::path& folder);

/// A file or folder that is written beside its destination, or inside it if that is an empty folder, and appears there
/// whole or not at all. What a killed process left behind for the same destination is removed.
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
