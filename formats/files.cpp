#include "formats/files.hpp"

#include <cerrno>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/errors.hpp"

namespace nmgen {
namespace {

[[noreturn]] void fail_with_errno(std::string_view action, const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path.string(), cause);
}

}  // namespace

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

void fail_on(const std::filesystem::filesystem_error& error) {
  const std::string target = error.path2().empty() ? "" : " to " + error.path2().string();
  fail("{}{}: {}", error.path1().string(), target, error.code().message());
}

}  // namespace nmgen
