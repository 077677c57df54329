// A layout's columns are in another order than those of x if the weight is permuted, or is in atoms with group ids.
#pragma once

#include "ptx/memory.cuh"

namespace kernels {

/// The column of x that the layout's `column` meets.
template <class Config>
int source_column(const u8* weights, int column) {
  if constexpr (Config::permutes) {
    return ptx::read_index(reinterpret_cast<const int*>(weights + Config::columns_offset) + column);
  } else {
    return column;
  }
}

}  // namespace kernels
