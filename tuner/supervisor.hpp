// A GPU fault poisons its process and a hung kernel never returns, so the search runs in a child that may be lost.
#pragma once

#include <chrono>
#include <functional>

#include "cache/contents.hpp"

namespace nmgen {

/// Hears which candidate is about to run on the GPU, and null when none is.
using Announce = std::function<void(const Trial*)>;

/// Runs `work` in a child process until it returns. If the child dies, faults or stays silent for `patience` while a
/// candidate is announced, that trial goes to `on_crash` and a new child starts. Any other failure is thrown here.
/// The caller must have one thread, and must not have used the GPU: a forked child inherits neither.
void supervise(const std::function<void(const Announce&)>& work, const std::function<void(const Trial&)>& on_crash,
               std::chrono::milliseconds patience);

}  // namespace nmgen
