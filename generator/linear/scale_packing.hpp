// Moves all of a weight but its values and positions between the portable form and its layout.
#pragma once

#include <span>
#include <vector>

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// Atoms need each group's columns side by side, so with group ids they take the columns in this order. Otherwise it is
/// empty.
std::vector<int32_t> atom_columns(const PackedWeight& weight);

/// A code that may pad a row without overflow: the zero point of its last group, or zero.
int padding_code(const PackedWeight& weight, int64_t row);

/// `columns` is the weight's `atom_columns`.
void write_scales(const PackedWeight& weight, bool gated, std::span<const int32_t> columns,
                  std::span<std::byte> layout);

/// Sets those parts of `weight`, whose info is given.
void read_scales(std::span<const std::byte> layout, bool gated, PackedWeight& weight);

}  // namespace nmgen
