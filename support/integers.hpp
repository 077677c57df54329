#pragma once

#include <cstdint>

namespace nmgen {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

/// The lowest `count` bits, of 1 to 64.
constexpr uint64_t low_bits(int64_t count) { return ~uint64_t{0} >> (64 - count); }

}  // namespace nmgen
