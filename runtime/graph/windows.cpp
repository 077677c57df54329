#include "runtime/graph/windows.hpp"

#include <bit>
#include <limits>

#include "generator/attention/graph_kind.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

using kernels::Tile;
using kernels::window_rows;

/// The windows that one order of the rows gives, counted but not yet written.
class Squeezed {
 public:
  /// The edges are sorted by column and then by row. `places` says where the order puts each one's row.
  Squeezed(const DeviceIds& places, const DeviceIds& columns, int rows, const DeviceIds& has_repeat,
           const GraphWork& work)
      : by_window_(work.sort({places, columns}, rows - 1, std::countr_zero<unsigned>(window_rows))),
        first_edges_(work.offsets_of(by_window_.keys, static_cast<int>(ceil_div(rows, window_rows)), window_rows)),
        columns_before_(work.array(places.size + 1)),
        first_tiles_(work.array(first_edges_.size)) {
    work.run(kernels::MarkColumns{places.size, edges(), columns_before_.data(), has_repeat.data()});
    work.scan(columns_before_);
    work.run(
        kernels::CountTiles{first_tiles_.size - 1, first_edges_.data(), columns_before_.data(), first_tiles_.data()});
    work.scan(first_tiles_);
    tiles_ = work.last_of(first_tiles_);
  }

  int tiles() const { return tiles_; }

  Windows write(DeviceIds row_order, const GraphWork& work) const {
    Windows windows{first_tiles_, work.array<Tile>(tiles_), std::move(row_order)};
    const auto rows_of_columns = work.array<kernels::u64>(tiles_ * Tile::width);
    work.run(kernels::WriteColumns{edges().count, edges(), first_edges_.data(), columns_before_.data(),
                                   first_tiles_.data(), windows.tiles.data(), rows_of_columns.data()});
    work.run(kernels::WriteTileEdges{tiles_ * window_rows, rows_of_columns.data(), windows.tiles.data()});
    return windows;
  }

 private:
  kernels::WindowEdges edges() const {
    return {by_window_.keys.size, by_window_.keys.data(), by_window_.values.data()};
  }

  GraphWork::Sorted by_window_;
  DeviceIds first_edges_;
  DeviceIds columns_before_;
  DeviceIds first_tiles_;
  int tiles_ = 0;
};

DeviceIds similar_rows_together(const Adjacency& adjacency, const GraphWork& work) {
  const DeviceIds signatures = work.array(adjacency.rows());
  work.run(kernels::SignRows{signatures.size, adjacency.offsets.data(), adjacency.columns.data(), signatures.data()});
  return work.sort({signatures}, std::numeric_limits<int>::max()).values;
}

}  // namespace

Windows windows_of(const Adjacency& adjacency, int columns, const GraphWork& work) {
  const int rows = adjacency.rows();
  const int edges = adjacency.columns.size;
  const auto by_column = work.sort({adjacency.columns, work.groups_of(adjacency.offsets, edges)}, columns - 1);
  const DeviceIds has_repeat = work.zeros(1);
  const Squeezed in_order(by_column.values, by_column.keys, rows, has_repeat, work);
  if (work.last_of(has_repeat) != 0) return {};

  const DeviceIds order = similar_rows_together(adjacency, work);
  const DeviceIds places = work.array(rows);
  work.run(kernels::InvertOrder{rows, order.data(), places.data()});
  const Squeezed sorted(work.gather(places, by_column.values), by_column.keys, rows, has_repeat, work);

  const bool is_sorted = sorting_rows_pays(in_order.tiles(), sorted.tiles());
  const Squeezed& chosen = is_sorted ? sorted : in_order;
  return tiles_pay(edges, chosen.tiles()) ? chosen.write(is_sorted ? order : DeviceIds(), work) : Windows();
}

}  // namespace nmgen
