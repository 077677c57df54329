#pragma once

#include <filesystem>
#include <string_view>

#include "support/files.hpp"

namespace nmgen {

/// The file appears whole or not at all, and never in place of `input`.
inline void write_text(const std::filesystem::path& path, std::string_view text, const std::filesystem::path& input) {
  const StagedOutput output(path, StagedOutput::Kind::file, {&input, 1});
  write_file(output.path(), text);
  output.commit();
}

}  // namespace nmgen
