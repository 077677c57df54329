#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// Throws, naming `name`, unless the weight keeps every rule of docs/packed-format.md, on which the kernels rely.
void check_weight(const PackedWeight& weight, std::string_view name);

/// Whether x can be quantised with this static scale: it is positive, and both it and its inverse are finite.
bool is_valid_input_scale(float scale);

}  // namespace nmgen
