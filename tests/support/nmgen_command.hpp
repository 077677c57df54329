// Runs `nmgen`. A test program that does must be built after that target.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tests/support/catch.hpp"
#include "tests/support/run_command.hpp"

/// The build leaves the command beside the test programs.
inline std::string nmgen_path() { return std::filesystem::canonical("/proc/self/exe").parent_path() / "nmgen"; }

inline CommandResult run_nmgen(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), nmgen_path());
  return run_command(arguments);
}

/// Of a command that must succeed.
inline std::string output_of(const std::vector<std::string>& arguments) {
  const CommandResult result = run_nmgen(arguments);
  INFO(result.err);
  REQUIRE(result.status == 0);
  return result.out;
}

/// Of a command that must exit with `status`, and print no result.
inline std::string error_of(int status, const std::vector<std::string>& arguments) {
  const CommandResult result = run_nmgen(arguments);
  CHECK(result.status == status);
  CHECK(result.out.empty());
  return result.err;
}
