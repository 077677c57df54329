// How x is quantised. The kernels give the same bits.
#pragma once

#include "formats/numbers/quant.hpp"

namespace nmgen {

/// A column of x is an outlier if a magnitude in it exceeds this, as in LLM.int8().
constexpr float outlier_threshold = 6;

/// x is about code · scale, except in the outlier columns, whose codes are 0.
struct QuantisedActivations {
  std::vector<std::byte> codes;          ///< [rows, k] in the activations' format.
  std::vector<float> scales;             ///< [rows]. A static scale is repeated.
  std::vector<int32_t> outlier_columns;  ///< Ascending, and at most `quant.outliers` of them.
};

/// Quantises `x`, which is [rows, k]. Only a static quant reads `static_scale`.
QuantisedActivations quantise_activations(std::span<const float> x, int64_t k, const Quant& quant,
                                          float static_scale = 0);

}  // namespace nmgen
