#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "nmgen/types.hpp"

namespace nmgen {

constexpr int size_of(DType dtype) { return dtype == DType::fp32 ? 4 : 2; }

std::string_view name_of(DType dtype);
DType parse_dtype(std::string_view text);

/// Exact. `bytes` need not be aligned.
std::vector<float> to_floats(std::span<const std::byte> bytes, DType dtype);

/// Rounds to nearest, ties to even.
std::vector<std::byte> from_floats(std::span<const float> values, DType dtype);

constexpr double largest_finite(DType dtype) {
  return dtype == DType::fp32 ? 0x1.fffffep127 : dtype == DType::fp16 ? 65504 : 0x1.fep127;
}

}  // namespace nmgen
