// Jobs that group rows into windows, and write their tiles. Each is called for every index below its `count`.
#pragma once

#include "graph/jobs.cuh"
#include "graph/locality_jobs.cuh"

namespace kernels {

/// Sorting by this brings similar rows together. It is the least hash of a row's columns, which two rows share as often
/// as their columns overlap, and then the row's length.
struct SignRows {
  int count;
  const int* offsets;
  const int* columns;
  int* signatures;

  void operator()(int row) const {
    constexpr int most_sampled = 1024;
    const int length = offsets[row + 1] - offsets[row];
    int least = (1 << label_bits) - 1;
    for (int i = 0; i < smaller(length, most_sampled); ++i)
      least = smaller(least, first_label(columns[offsets[row] + i]));
    signatures[row] = least >> 1 << 8 | length_class(length);
  }
};

/// Edges sorted by window, then by column, and then by row.
struct WindowEdges {
  int count;
  const int* places;  ///< Of their rows, in the order of the windows.
  const int* columns;

  int window(int edge) const { return places[edge] / window_rows; }

  bool starts_column(int edge) const {
    return edge == 0 || edge == count || window(edge) != window(edge - 1) || columns[edge] != columns[edge - 1];
  }
};

/// For each edge.
struct MarkColumns {
  int count;
  WindowEdges edges;
  int* starts_column;
  int* has_repeat;

  void operator()(int edge) const {
    const bool starts = edges.starts_column(edge);
    starts_column[edge] = starts ? 1 : 0;
    if (!starts && edges.places[edge] == edges.places[edge - 1]) *has_repeat = 1;
  }
};

/// For each window.
struct CountTiles {
  int count;
  const int* first_edges;
  const int* columns_before;  ///< For each edge.
  int* tiles;

  void operator()(int window) const {
    tiles[window] =
        ceil_div(columns_before[first_edges[window + 1]] - columns_before[first_edges[window]], Tile::width);
  }
};

/// For each edge. The one that starts a column writes that column, and a mask of its rows.
struct WriteColumns {
  int count;
  WindowEdges edges;
  const int* first_edges;
  const int* columns_before;
  const int* first_tiles;
  Tile* tiles;
  u64* rows_of_columns;

  void operator()(int edge) const {
    if (!edges.starts_column(edge)) return;
    u64 rows = 0;
    int next = edge;
    do {
      rows |= u64{1} << edges.places[next] % window_rows;
    } while (!edges.starts_column(++next));

    const int window = edges.window(edge);
    const int place = first_tiles[window] * Tile::width + columns_before[edge] - columns_before[first_edges[window]];
    const int end = next == first_edges[window + 1] ? first_tiles[window + 1] * Tile::width : place + 1;
    for (int at = place; at < end; ++at) {
      tiles[at / Tile::width].columns[at % Tile::width] = edges.columns[edge];
      rows_of_columns[at] = at == place ? rows : 0;
    }
  }
};

/// For each row of each tile.
struct WriteTileEdges {
  int count;
  const u64* rows_of_columns;
  Tile* tiles;

  void operator()(int index) const {
    const int tile = index / window_rows;
    const int row = index % window_rows;
    u64 edges = 0;
    for (int i = 0; i < Tile::width; ++i) edges |= (rows_of_columns[tile * Tile::width + i] >> row & 1) << i;
    tiles[tile].edges[0][row] = static_cast<u32>(edges);
    tiles[tile].edges[1][row] = static_cast<u32>(edges >> 32);
  }
};

}  // namespace kernels
