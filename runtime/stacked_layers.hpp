#pragma once

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// The rows of the layer `gate`, and then those of `up`, with no value changed. Scales for a whole tensor become one
/// for each row.
PackedLayer stack_layers(PackedLayer first, PackedLayer second, std::string_view gate, std::string_view up);

}  // namespace nmgen
