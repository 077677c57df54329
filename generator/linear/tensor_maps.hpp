// Operands as TMA takes them.
#pragma once

#include <bit>

#include "generator/problem.hpp"
#include "linear/arguments.cuh"

namespace nmgen {

inline kernels::TensorMap map_of(const TiledMatrix& matrix, const Launcher& launcher) {
  return std::bit_cast<kernels::TensorMap>(launcher.encode(matrix));
}

/// With `stack_bytes`, the maps reach over all of a stack of such matrices.
inline kernels::TmaOperand boxed(TiledMatrix matrix, const Launcher& launcher, int64_t stack_bytes = 0) {
  const auto last_box_rows = static_cast<int>(matrix.rows % matrix.box_rows);
  if (stack_bytes > 0) matrix.rows = stack_bytes / matrix.row_bytes;
  const kernels::TensorMap whole = map_of(matrix, launcher);
  matrix.box_rows = last_box_rows;
  return {whole, matrix.box_rows == 0 ? whole : map_of(matrix, launcher)};
}

}  // namespace nmgen
