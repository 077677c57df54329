#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "formats/reference.hpp"

namespace nmgen {

/// The right values of one result, and how far from them a kernel's may be.
struct ExpectedTensor {
  DType dtype = DType::fp32;
  int64_t row_length = 1;  ///< Of a node or an edge.
  std::vector<double> values;
  std::vector<float> bounds;

  static ExpectedTensor zeros(DType dtype, int64_t rows, int64_t row_length);

  /// `slack` is how far off the kernel may be before it rounds the value to `dtype`.
  void set(int64_t index, double value, double slack);

  /// `result` holds as many values, in `dtype`. A fault names `name`, and the row and place of a wrong value.
  Verdict compare(std::string_view name, std::span<const std::byte> result) const;
};

}  // namespace nmgen
