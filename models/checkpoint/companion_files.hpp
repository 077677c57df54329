// Which files of a model's folder go into a copy of it. A copy is made to be shared, so a file goes only if it is
// known to be the model's: by its name, or because one of the model's files names it.
#pragma once

#include "models/checkpoint/checkpoint.hpp"

namespace nmgen {

struct LeftOutFile {
  std::filesystem::path path;  ///< Perhaps a whole folder.
  std::string_view reason;
};

/// What a model's folder holds beside the checkpoint's shards and index, as sorted paths relative to it.
struct CompanionFiles {
  std::vector<std::filesystem::path> kept;
  std::vector<LeftOutFile> left_out;
};

/// Throws if the copy would be another model, because its config or its adapter cannot go.
CompanionFiles companion_files(const Checkpoint& checkpoint);

}  // namespace nmgen
