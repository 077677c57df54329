#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace nmgen {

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
