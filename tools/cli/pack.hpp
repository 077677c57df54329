#pragma once

#include <filesystem>

#include "models/pack/pack_model.hpp"

namespace nmgen {

struct UnpackOptions {
  std::filesystem::path packed;
  std::filesystem::path output;
};

void run_pack(const PackOptions& options);
void run_unpack(const UnpackOptions& options);

}  // namespace nmgen
