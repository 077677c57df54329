#pragma once

#include "runtime/graph/adjacency.hpp"

namespace nmgen {

/// The index of the tensor-core family, as in kernels::GraphIndex.
struct Windows {
  DeviceIds first_tiles;  ///< For each window, and then the total.
  DeviceArray<kernels::Tile> tiles;
  DeviceIds row_order;

  size_t bytes() const { return first_tiles.bytes() + tiles.bytes() + row_order.bytes(); }
};

/// It has no tiles if they would not pay, or if an edge is repeated, which a bit cannot count.
Windows windows_of(const Adjacency& adjacency, int columns, const GraphWork& work);

}  // namespace nmgen
