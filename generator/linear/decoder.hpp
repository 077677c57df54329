// The templates that read a layout, as generated source includes them and names them.
#pragma once

#include <string>
#include <vector>

#include "formats/weight/packed_weight.hpp"
#include "generator/source.hpp"

namespace nmgen {

struct Decoder {
  std::vector<std::string> headers;
  std::string type;

  /// As the `Weights` of its `Config`, which must have `k` and `Value` already.
  void add_to(Instantiation& code) const;
};

/// It has `weight(row, column)`, and for records whatever the CUDA cores need.
Decoder decoder_of(const WeightInfo& info);

/// For a weight that the tensor cores take. One in fp32 is split into `parts`.
Decoder tensor_decoder_of(const WeightInfo& info, int parts);

/// Adds to a `Config` what linear/column_order.cuh reads.
void describe_column_order(const WeightInfo& weight, Instantiation& code);

}  // namespace nmgen
