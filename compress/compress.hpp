// From dense rows to a packed weight.
#pragma once

#include "formats/weight/packed_weight.hpp"
#include "nmgen/linear.hpp"

namespace nmgen {

PackedLayer pack_layer(const HostWeight& weight);

}  // namespace nmgen
