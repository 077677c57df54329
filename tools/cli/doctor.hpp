#pragma once

#include <filesystem>

namespace nmgen {

struct DoctorOptions {
  std::filesystem::path database;
};

/// Prints what it finds, and then throws if kernels cannot run here.
void run_doctor(const DoctorOptions& options);

}  // namespace nmgen
