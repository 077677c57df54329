// The tensors that a packed weight is made of.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "formats/tensor.hpp"

namespace nmgen {

/// Its name is what follows that of the dense tensor and a dot, as in `values`.
struct WeightPart : TensorInfo {
  SharedBytes PackedWeight::*bytes = nullptr;
  int64_t rows_covered = 0;  ///< How many rows of the weight share a row of this. Zero where all of them do.

  /// Where the bytes for the weight's rows from `row` begin. `row` is a multiple of `rows_covered`.
  int64_t offset_of(int64_t row) const {
    return rows_covered == 0 ? 0 : row / rows_covered * (size_in_bytes() / shape.front());
  }
};

/// The values, the positions, any permutation, and whatever the quant adds.
std::vector<WeightPart> parts_of(const WeightInfo& info);

/// Consecutive rows are a weight of their own if the first is a multiple of this.
int64_t row_step(const WeightInfo& info);

/// The same for columns, if the weight has neither a permutation nor group ids.
int64_t column_step(const WeightInfo& info);

}  // namespace nmgen
