// Quantises a packed weight by rounding to nearest.
#pragma once

#include <cmath>

#include "formats/weight/packed_weight.hpp"

namespace nmgen {

struct QuantLoss {
  double error_squares = 0;
  double weight_squares = 0;

  void add(const QuantLoss& other) {
    error_squares += other.error_squares;
    weight_squares += other.weight_squares;
  }

  /// In the Frobenius norm.
  double relative() const { return error_squares == 0 ? 0 : std::sqrt(error_squares / weight_squares); }
};

struct QuantiseOptions {
  std::string_view name;             ///< For messages.
  std::optional<float> input_scale;  ///< For a static quant, and for no other.

  // For a weight that is some rows of a larger one.
  int64_t first_row = 0;
  ValueRange whole_range = {};  ///< Only a tensor scale needs it.
};

struct Quantised {
  PackedWeight weight;
  QuantLoss loss;
};

/// `plain` is not quantised. Its zeros stay exactly zero. Throws at a NaN or an infinity.
Quantised quantise(const PackedWeight& plain, const Quant& quant, const QuantiseOptions& options);

/// Of all the weights. It throws as `quantise` does.
ValueRange value_range(const PackedWeight& plain, std::string_view name, int64_t first_row);

/// Throws unless there is a usable scale if, and only if, the quant is static.
void check_input_scale(const Quant& quant, std::optional<float> input_scale);

}  // namespace nmgen
