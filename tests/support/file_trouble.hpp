// Real trouble for a database file: a lock, missing permissions and a full disk.
#pragma once

#include <csignal>
#include <filesystem>

#include <sys/resource.h>
#include <unistd.h>

#include "cache/sqlite.hpp"
#include "tests/support/catch.hpp"

/// Keeps out readers and writers alike.
struct ExclusiveLock {
  explicit ExclusiveLock(const std::filesystem::path& path) : connection(path, false) {
    connection.execute("BEGIN EXCLUSIVE");
  }
  nmgen::sqlite::Connection connection;
};

/// Takes write permission from a file and its folder. Root ignores permissions, so it acts as nobody meanwhile.
class ReadOnly {
 public:
  explicit ReadOnly(const std::filesystem::path& file) : folder_(file.parent_path()) {
    std::filesystem::permissions(file, std::filesystem::perms{0444});
    std::filesystem::permissions(folder_, std::filesystem::perms{0555});
    if (user_ == 0) REQUIRE(seteuid(65534) == 0);
  }
  ~ReadOnly() {
    CHECK(seteuid(user_) == 0);
    std::filesystem::permissions(folder_, std::filesystem::perms::owner_all);
  }

 private:
  std::filesystem::path folder_;
  uid_t user_ = geteuid();
};

/// While it lives, no file grows past `bytes`. That includes a log of the tests, so assert only afterwards.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit before_{};
  void (*handler_)(int) = std::signal(SIGXFSZ, SIG_IGN);
};
