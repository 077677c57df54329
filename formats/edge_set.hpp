#pragma once

#include <cstdint>
#include <vector>

#include "formats/errors.hpp"
#include "formats/host_graph.hpp"

namespace nmgen {

/// Collects edges, in memory and time that grow with their number alone, however large the ids.
class EdgeSet {
 public:
  /// An `undirected` set takes each edge in both directions.
  explicit EdgeSet(bool undirected) : undirected_(undirected) {}

  void add(int64_t source, int64_t target) {
    keys_.push_back(target << 32 | source);
    if (undirected_) keys_.push_back(source << 32 | target);
    if (std::ssize(keys_) > max_edges) fail("there are more edges than the limit of {}", max_edges);
  }

  /// Sorted by target and then source, with no repeats.
  HostGraph to_graph(int64_t rows, int64_t columns) &&;

 private:
  bool undirected_;
  std::vector<uint64_t> keys_;
};

}  // namespace nmgen
