// Operands as TMA takes them.
#pragma once

#include <bit>

#include "generator/problem.hpp"
#include "linear/arguments.cuh"

namespace nmgen {

inline kernels::TensorMap map_of(const TiledMatrix& matrix, const Launcher& launcher) {
  return std::bit_cast<kernels::TensorMap>(launcher.encode(matrix));
}

inline kernels::TmaOperand boxed(TiledMatrix matrix, const Launcher& launcher) {
  const kernels::TensorMap whole = map_of(matrix, launcher);
  matrix.box_rows = static_cast<int>(matrix.rows % matrix.box_rows);
  return {whole, matrix.box_rows == 0 ? whole : map_of(matrix, launcher)};
}

}  // namespace nmgen
