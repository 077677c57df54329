#include "formats/staged_output.hpp"

#include <cerrno>
#include <cstdlib>

#include <fcntl.h>
#include <sys/file.h>

#include "formats/errors.hpp"

namespace nmgen {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view staging_infix = ".partial-";

/// Its writer holds a lock on this file of a staging folder, which the system lets go if the writer is killed.
constexpr const char* lock_name = ".nmgen-lock";

void remove_abandoned_staging(const fs::path& destination) {
  const std::string prefix = destination.filename().string() + std::string(staging_infix);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(destination.parent_path(), ignored)) {
    if (!entry.path().filename().string().starts_with(prefix)) continue;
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
  if (kind == StagedOutput::Kind::folder && !(fs::is_directory(path) && fs::is_empty(path))) {
    fail("{} exists and is not an empty folder; remove it, or choose another name", path.string());
  }
}

}  // namespace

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
  remove_abandoned_staging(destination_);

  std::string staging = fmt::format("{}{}XXXXXX", destination_.string(), staging_infix);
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

void StagedOutput::commit() const {
  refuse_database(destination_);  // A tuner may have made one in the meantime.
  std::error_code error;
  fs::rename(path(), destination_, error);  // This refuses a folder that has been filled in the meantime.
  if (error) fail("cannot write {}: {}", destination_.string(), error.message());
}

}  // namespace nmgen
