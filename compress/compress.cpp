#include "compress/compress.hpp"

#include "compress/detection.hpp"
#include "compress/quantise.hpp"
#include "formats/weight/packing.hpp"
#include "support/errors.hpp"

namespace nmgen {

PackedLayer pack_layer(const HostWeight& weight) {
  WeightInfo info{weight.n, weight.k, weight.dtype};
  require_valid_shape(info);
  if (weight.values == nullptr) fail("the weight's values are null");
  const Quant quant = Quant::parse(weight.quant, weight.dtype);
  check_input_scale(quant, weight.input_scale);
  const std::span dense(static_cast<const std::byte*>(weight.values), info.dense_bytes());
  // A caller can fill in any numbers, so they go through the parser's checks.
  info.pattern = weight.pattern ? Pattern::parse(weight.pattern->text())
                                : detect_pattern(dense, {info.n, info.k, info.dtype, {}, quant}, info.dtype);
  const std::span bias(static_cast<const std::byte*>(weight.bias), weight.bias ? info.n * size_of(info.dtype) : 0);
  PackedWeight packed = pack_weight(dense, info, "the weight");
  if (!quant.is_none()) packed = quantise(packed, quant, {"the weight", weight.input_scale}).weight;
  return {std::move(packed), SharedBytes::own({bias.begin(), bias.end()})};
}

}  // namespace nmgen
