#pragma once

#include <cstdint>
#include <numeric>
#include <span>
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

/// The edges of each node, in their own order.
class EdgeGroups {
 public:
  /// `ends` is a graph's targets or its sources, each below `nodes`.
  EdgeGroups(std::span<const int32_t> ends, int64_t nodes) : starts_(nodes + 1), edges_(ends.size()) {
    for (const int32_t node : ends) ++starts_[node];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int32_t edge = std::ssize(ends) - 1; edge >= 0; --edge) edges_[--starts_[ends[edge]]] = edge;
  }

  std::span<const int32_t> of(int64_t node) const {
    return {edges_.data() + starts_[node], edges_.data() + starts_[node + 1]};
  }

 private:
  std::vector<int32_t> starts_;
  std::vector<int32_t> edges_;
};

}  // namespace nmgen
