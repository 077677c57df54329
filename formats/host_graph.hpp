#pragma once

#include <cstdint>
#include <vector>

namespace nmgen {

// Kernels count nodes and edges in 32 bits, with room to round them up.
constexpr int64_t max_nodes = int64_t{1} << 30;
constexpr int64_t max_edges = 2'000'000'000;

/// Edge e leads from the key `sources[e]`, a column, to the query `targets[e]`, a row.
struct HostGraph {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<int32_t> sources;
  std::vector<int32_t> targets;

  int64_t edges() const { return static_cast<int64_t>(sources.size()); }
  bool operator==(const HostGraph&) const = default;
};

}  // namespace nmgen
