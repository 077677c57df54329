// A graph in CSR, made from what the caller gave.
#pragma once

#include "runtime/graph/graph_work.hpp"

namespace nmgen {

struct Adjacency {
  DeviceIds offsets;
  DeviceIds columns;
  DeviceIds edge_ids;  ///< As in kernels::GraphIndex.

  int rows() const { return offsets.size - 1; }
  size_t bytes() const { return offsets.bytes() + columns.bytes() + edge_ids.bytes(); }
};

// These throw if a size or an id is out of range.
Adjacency adjacency_of(const Csr& csr, const GraphWork& work);
Adjacency adjacency_of(const EdgeList& list, const GraphWork& work);

Adjacency transposed(const Adjacency& adjacency, int columns, const GraphWork& work);

}  // namespace nmgen
