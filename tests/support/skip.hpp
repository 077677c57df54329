#pragma once

#include <string_view>

/// Records that the current test cannot run here, which Catch2 2 has no way to say: `if (!gpu) return skip("no GPU");`.
/// Skipped tests are listed at the end, and ctest reports a program that skipped all of them as skipped.
void skip(std::string_view reason);
