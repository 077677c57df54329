#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// Throws, naming `name`, unless the weight keeps every rule of docs/packed-format.md, on which the kernels rely.
void check_weight(const PackedWeight& weight, std::string_view name);

}  // namespace nmgen
