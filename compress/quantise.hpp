// Quantises a packed weight by rounding to nearest.
#pragma once

#include "compress/pruning.hpp"

namespace nmgen {

struct QuantiseOptions {
  std::string_view name;             ///< For messages.
  std::optional<float> input_scale;  ///< For a static quant, and for no other.

  // For a weight that is some rows of a larger one.
  int64_t first_row = 0;
  std::optional<ValueRange> whole_range = {};  ///< For a tensor scale, and for no other.
};

struct Quantised {
  PackedWeight weight;
  Loss loss;
};

/// `plain` is not quantised. Its zeros stay exactly zero. Throws at a NaN or an infinity.
Quantised quantise(const PackedWeight& plain, const Quant& quant, const QuantiseOptions& options);

/// Sets the quant, and those of its parts that no value decides: the input scale and the group ids.
PackedWeight with_quant(PackedWeight weight, const Quant& quant, std::optional<float> input_scale);

/// Of all the weights. It throws as `quantise` does.
ValueRange value_range(const PackedWeight& plain, std::string_view name, int64_t first_row);

/// Throws unless there is a usable scale if, and only if, the quant is static.
void check_input_scale(const Quant& quant, std::optional<float> input_scale);

}  // namespace nmgen
