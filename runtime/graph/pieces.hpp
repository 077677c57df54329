#pragma once

#include "runtime/graph/graph_work.hpp"

namespace nmgen {

/// As in kernels::GraphIndex.
struct Pieces {
  DeviceArray<kernels::Piece> all;
  DeviceArray<kernels::Piece> split_rows;
  int slots = 0;

  size_t bytes() const { return all.bytes() + split_rows.bytes(); }
};

/// Cuts the rows that `offsets` bounds into pieces of `longest`, a multiple of `granule`.
Pieces cut_into_pieces(const DeviceIds& offsets, int longest, int granule, const GraphWork& work);

}  // namespace nmgen
