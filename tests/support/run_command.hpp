// Runs a program as a user does.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include <sys/wait.h>

#include "tests/support/temporary_folder.hpp"

struct CommandResult {
  int status = 0;  ///< 128 plus the signal's number, if one ended it.
  std::string out;
  std::string err;
};

inline CommandResult run_command(const std::vector<std::string>& words) {
  const auto quoted = [](const std::string& word) {
    std::string text = " '";
    for (const char letter : word) text += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    return text + "'";
  };
  const TemporaryFolder folder;
  std::string line = "exec";
  for (const std::string& word : words) line += quoted(word);
  line += " </dev/null >" + quoted(folder / "out") + " 2>" + quoted(folder / "err");
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), file_contents(folder / "out"),
          file_contents(folder / "err")};
}
