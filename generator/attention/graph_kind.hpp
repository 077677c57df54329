#pragma once

#include <compare>
#include <cstdint>

#include "formats/graph/host_graph.hpp"

namespace nmgen {

/// All that a winner knows of its graph. It is coarse, so that a new mini-batch is nearly always of the same kind.
struct GraphKind {
  int edges = 0;   ///< Rounded up to a power of 8, within limits.
  int degree = 0;  ///< The mean, rounded up to a power of 4, within limits.
  int reuse = 0;   ///< How many edges share each column of a tile, rounded down to a power of 2. Zero with no tiles.

  /// `tiles` is zero if the graph has none, or if they would go unused.
  static GraphKind of(int64_t rows, int64_t edges, int64_t tiles);

  double typical_edges() const { return edges / 3.0; }

  auto operator<=>(const GraphKind&) const = default;  // NOLINT(modernize-use-nullptr): it has no pointer.
};

/// Whether a graph is large and dense enough for its windows to be worth counting.
bool may_gain_from_windows(int64_t rows, int64_t edges);

/// Windows of sorted rows scatter q and the result, so they must save some tiles over rows in their own order.
constexpr bool sorting_rows_pays(int64_t tiles, int64_t sorted_tiles) { return 10 * sorted_tiles < 9 * tiles; }

/// Whether tiles gather clearly fewer keys than CSR does.
bool tiles_pay(int64_t edges, int64_t tiles);

/// The tiles that the GPU would make of this graph: none if they do not pay, or if an edge is repeated.
int64_t count_tiles(const HostGraph& graph);

}  // namespace nmgen
