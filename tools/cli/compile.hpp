// The commands that generate kernels with no GPU.
#pragma once

#include "tools/cli/subject.hpp"

namespace nmgen {

class Nvrtc;

/// The one that the runtime would take on this machine. Its version is part of every cubin's key.
const Nvrtc& local_compiler();

struct CompileOptions {
  ProblemOptions problems;
  Target target;
  bool json = false;
};

void run_compile(const CompileOptions& options);
void run_emit(const CompileOptions& options);

}  // namespace nmgen
