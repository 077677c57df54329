#include "support/files.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <vector>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/errors.hpp"

namespace nmgen {
namespace {

[[noreturn]] void fail_with_errno(std::string_view action, const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path.string(), cause);
}

namespace fs = std::filesystem;

constexpr std::string_view staging_infix = ".partial-";

/// Its writer holds a lock on this file of a staging folder, which the system lets go if the writer is killed.
constexpr const char* lock_name = ".nmgen-lock";

bool is_staging_for(const fs::path& entry, const fs::path& destination) {
  return entry.filename().native().starts_with(destination.filename().string() + std::string(staging_infix));
}

void require_vacant(const fs::path& folder) {
  if (!is_vacant(folder))
    fail("{} exists and is not an empty folder; remove it, or choose another name", folder.string());
}

/// Moves all that `source` holds, or nothing. No library opens a model's folder that lacks its config, so that is last.
void fill_folder(const fs::path& folder, const fs::path& source) {
  const FileDescriptor lock(folder, O_RDONLY);
  flock(lock.get(), LOCK_EX);
  require_vacant(folder);
  std::vector<fs::path> entries(fs::directory_iterator(source), {});
  std::ranges::sort(entries, {}, [](const fs::path& entry) { return entry.filename() == "config.json"; });
  for (const fs::path& entry : entries) restrict_like(entry, source);  // `source` no longer keeps anyone out.
  for (auto next = entries.begin(); next != entries.end(); ++next) {
    std::error_code error, ignored;
    fs::rename(*next, folder / next->filename(), error);
    if (!error) continue;
    for (const fs::path& moved : std::span(entries.begin(), next)) fs::remove_all(folder / moved.filename(), ignored);
    fail("cannot write {}: {}", folder.string(), error.message());
  }
}

void remove_abandoned_staging(const fs::path& place, const fs::path& destination) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(place, ignored)) {
    if (!is_staging_for(entry, destination)) continue;
    // A writer makes its output only once it has the lock.
    if (!fs::exists(entry.path() / lock_name, ignored) || !fs::exists(entry.path() / destination.filename(), ignored))
      continue;
    const FileDescriptor lock(entry.path() / lock_name, O_WRONLY);
    if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(entry.path(), ignored);
  }
}

bool is_database(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && MappedFile(path).text().starts_with("SQLite format 3");
}

/// SQLite keeps a database's latest changes in files that are named after it.
void refuse_database(const fs::path& path) {
  const std::string& name = path.native();
  for (const std::string_view suffix : {"", "-journal", "-wal", "-shm"}) {
    if (!name.ends_with(suffix) || !is_database(name.substr(0, name.size() - suffix.size()))) continue;
    fail("the output {} is {}a database; choose another name", name, suffix.empty() ? "" : "part of ");
  }
}

void check_replaceable(const fs::path& path, StagedOutput::Kind kind, std::span<const fs::path> inputs) {
  for (const fs::path& input : inputs) {
    if (fs::equivalent(path, input)) fail("the output {} is an input; choose another name", path.string());
  }
  if (kind == StagedOutput::Kind::file && !fs::is_regular_file(path)) {
    fail("the output is one file, but {} is a folder or a device; name a file", path.string());
  }
  if (kind == StagedOutput::Kind::folder) require_vacant(path);
}

}  // namespace

bool is_vacant(const fs::path& folder) {
  return fs::is_directory(folder) && std::ranges::all_of(fs::directory_iterator(folder), [&](const fs::path& entry) {
           return entry.filename() == "lost+found" || is_staging_for(entry, folder);
         });
}

FileDescriptor::FileDescriptor(const std::filesystem::path& path, int flags)
    : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno("open", path);
}

FileDescriptor::~FileDescriptor() { close(descriptor_); }

MappedFile::MappedFile(const std::filesystem::path& path) {
  const FileDescriptor descriptor(path, O_RDONLY | O_NONBLOCK);  // A pipe would otherwise wait for a writer.
  struct stat status {};
  if (fstat(descriptor.get(), &status) != 0) fail_with_errno("read", path);
  if (!S_ISREG(status.st_mode)) fail("cannot read {}: it is not a regular file", path.string());
  if (status.st_size == 0) return;
  void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor.get(), 0);
  if (start == MAP_FAILED) fail_with_errno("map", path);
  start_ = static_cast<std::byte*>(start);
  size_ = status.st_size;
}

MappedFile::~MappedFile() {
  if (start_ != nullptr) munmap(start_, size_);
}

void MappedFile::release(std::span<const std::byte> part) const {
  const int64_t offset = part.data() - start_;
  const int64_t into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(start_ + offset - into_page, part.size() + into_page, MADV_DONTNEED);
}

OutputFile::OutputFile(const std::filesystem::path& path)
    : path_(path), descriptor_(path, O_WRONLY | O_CREAT | O_EXCL) {}

void OutputFile::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_with_errno("write", path_);
    offset += written;
    bytes = bytes.subspan(written);
  }
}

void OutputFile::finish() const {
  // Each close flushes the file, so that of a copy tells what the destructor's could not.
  const int copy = fcntl(descriptor_.get(), F_DUPFD_CLOEXEC, 0);
  if (copy < 0 || close(copy) != 0) fail_with_errno("write", path_);
}

void write_file(const std::filesystem::path& path, std::string_view text) {
  const OutputFile file(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.finish();
}

void restrict_like(const std::filesystem::path& copy, const std::filesystem::path& source) {
  struct stat own {};
  struct stat other {};
  if (stat(copy.c_str(), &own) != 0) fail_with_errno("read", copy);
  if (stat(source.c_str(), &other) != 0) fail_with_errno("read", source);
  const mode_t kept = S_ISDIR(own.st_mode) ? S_IRWXU | S_ISGID : S_IRUSR;
  mode_t mode = own.st_mode & ((other.st_mode & ACCESSPERMS) | kept);
  // What only the source's group may read stays with that group, or else with the owner alone.
  const bool is_for_group = (mode & S_IRGRP) != 0 && (other.st_mode & S_IROTH) == 0;
  if (is_for_group && own.st_gid != other.st_gid && chown(copy.c_str(), own.st_uid, other.st_gid) != 0)
    mode &= ~S_IRWXG;
  // Some file systems have one mode for all files, and refuse any change.
  if (mode != (own.st_mode & ALLPERMS) && chmod(copy.c_str(), mode) != 0) fail_with_errno("set the mode of", copy);
}

bool is_config(const std::filesystem::path& path) { return path.extension() == ".json" || path.extension() == ".JSON"; }

void fail_on(const std::filesystem::filesystem_error& error) {
  const std::string target = error.path2().empty() ? "" : " to " + error.path2().string();
  fail("{}{}: {}", error.path1().string(), target, error.code().message());
}

StagedOutput::StagedOutput(const fs::path& destination, Kind kind, std::span<const fs::path> inputs) try {
  if (destination.empty()) fail("the output has no name");
  if (kind == Kind::file && !destination.has_filename()) {
    fail("the output is one file, but {} names a folder; name a file", destination.string());
  }
  destination_ = fs::is_directory(destination) ? fs::canonical(destination) : fs::absolute(destination);
  if (!destination_.has_filename()) destination_ = destination_.parent_path();
  fs::create_directories(destination_.parent_path());
  if (fs::exists(destination_)) check_replaceable(destination_, kind, inputs);
  refuse_database(destination_);
  // A folder that exists may be a mount point, and has its own mode and owner, so it is filled from inside.
  const fs::path place = fs::is_directory(destination_) ? destination_ : destination_.parent_path();
  remove_abandoned_staging(place, destination_);

  std::string staging = fmt::format("{}{}XXXXXX", (place / destination_.filename()).string(), staging_infix);
  if (mkdtemp(staging.data()) == nullptr) {
    const std::string cause = std::generic_category().message(errno);
    fail("cannot write {}: {}", destination.string(), cause);
  }
  staging_ = staging;
  try {
    flock(lock_.emplace(staging_ / lock_name, O_WRONLY | O_CREAT).get(), LOCK_EX);
  } catch (const Error&) {
    fs::remove_all(staging_);
    throw;
  }
} catch (const fs::filesystem_error& error) {
  fail_on(error);
}

StagedOutput::~StagedOutput() {
  lock_.reset();  // NFS keeps a folder while a file in it is open.
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

void StagedOutput::commit() const try {
  if (staging_.parent_path() == destination_) return fill_folder(destination_, path());
  refuse_database(destination_);  // A tuner may have made one in the meantime.
  std::error_code error;
  fs::rename(path(), destination_, error);  // This refuses a folder that has been filled in the meantime.
  if (error) fail("cannot write {}: {}", destination_.string(), error.message());
} catch (const fs::filesystem_error& error) {
  fail_on(error);
}

}  // namespace nmgen
