#include "generator/attention/graph_kind.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "formats/graph/host_graph.hpp"
#include "graph/window_jobs.cuh"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using kernels::Tile;
using kernels::window_rows;

/// The first of `least`, `least` · `ratio`, ... `most` that reaches `value`.
int bucket(int64_t value, int least, int ratio, int most) {
  while (least < value && least < most) least *= ratio;
  return least;
}

struct HostCsr {
  explicit HostCsr(const HostGraph& graph) {
    const EdgeGroups groups(graph.targets, graph.rows);
    columns.reserve(graph.edges());
    for (int64_t row = 0; row < graph.rows; ++row) {
      for (const int32_t edge : groups.of(row)) columns.push_back(graph.sources[edge]);
      offsets.push_back(static_cast<int>(columns.size()));
    }
  }

  int64_t distinct_columns(std::span<const int> rows) const {
    std::vector<int> used;
    for (const int row : rows)
      used.insert(used.end(), columns.begin() + offsets[row], columns.begin() + offsets[row + 1]);
    std::ranges::sort(used);
    return std::unique(used.begin(), used.end()) - used.begin();
  }

  int64_t tiles(std::span<const int> order) const {
    int64_t count = 0;
    for (size_t first = 0; first < order.size(); first += window_rows) {
      count += ceil_div(distinct_columns(order.subspan(first, std::min<size_t>(window_rows, order.size() - first))),
                        Tile::width);
    }
    return count;
  }

  std::vector<int> offsets = {0};
  std::vector<int> columns;
};

}  // namespace

GraphKind GraphKind::of(int64_t rows, int64_t edges, int64_t tiles) {
  constexpr uint64_t most_reuse = 32;
  return {.edges = bucket(edges, 1 << 15, 8, 1 << 24),
          .degree = bucket(ceil_div(edges, std::max<int64_t>(rows, 1)), 4, 4, 256),
          .reuse = tiles == 0 ? 0
                              : static_cast<int>(
                                    std::min(std::bit_floor<uint64_t>(edges / (tiles * Tile::width)), most_reuse))};
}

bool may_gain_from_windows(int64_t rows, int64_t edges) { return edges > 1 << 15 && edges >= 8 * rows; }

bool tiles_pay(int64_t edges, int64_t tiles) { return tiles > 0 && 2 * edges >= 3 * tiles * Tile::width; }

int64_t count_tiles(const HostGraph& graph) {
  const HostCsr csr(graph);
  std::vector<int> order(graph.rows);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> signatures(graph.rows);
  const kernels::SignRows sign{
      .offsets = csr.offsets.data(), .columns = csr.columns.data(), .signatures = signatures.data()};
  for (const int& row : order) {
    if (csr.distinct_columns({&row, 1}) < csr.offsets[row + 1] - csr.offsets[row]) return 0;
    sign(row);
  }
  const int64_t in_order = csr.tiles(order);
  std::ranges::stable_sort(order, {}, [&](int row) { return signatures[row]; });
  const int64_t sorted = csr.tiles(order);
  const int64_t tiles = sorting_rows_pays(in_order, sorted) ? sorted : in_order;
  return tiles_pay(graph.edges(), tiles) ? tiles : 0;
}

}  // namespace nmgen
