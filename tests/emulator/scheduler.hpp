#pragma once

#include "support/random.hpp"
#include "tests/emulator/machine.hpp"

namespace nmgen::emulator {

/// Runs a grid one cluster at a time, in orders drawn from `random`. The caller holds the emulator's lock.
void run_grid(const Launch& launch, Random& random);

}  // namespace nmgen::emulator
