// Rasterisation: the order of the output tiles of a large batch.
//
// Tiles that run together should share their operands in L2. So tokens are cut into panels, and the order goes across
// a panel and then down all the rows before it starts the next:
//
//   rows \ tokens   panel 0    panel 1
//                   0  1  2    9 10
//                   3  4  5   11 12
//                   6  7  8   13 14
#pragma once

#include "ptx/thread.cuh"

namespace kernels {

/// A block's number among those of its product. A grouped kernel has several products.
template <class Config>
struct ProductBlock {
  static int index() { return ptx::block_index(); }
};

/// A panel is `Panel` tiles wide.
template <int N, int Rows, int Tokens, int Panel = ceil_div(2048, Tokens)>
class Rasterisation {
  static constexpr u32 row_tiles = ceil_div(N, Rows);
  static constexpr u32 panel = Panel;

 public:
  struct Corner {
    int row;
    int token;
  };

  explicit Rasterisation(i64 m) : token_tiles_(ceil_div(static_cast<u32>(m), Tokens)) {}

  u32 count() const { return row_tiles * token_tiles_; }

  Corner operator[](u32 index) const {
    const u32 first = index / (panel * row_tiles) * panel;
    const u32 width = smaller(panel, token_tiles_ - first);
    const u32 in_panel = index % (panel * row_tiles);
    return {static_cast<int>(in_panel / width * Rows), static_cast<int>((first + in_panel % width) * Tokens)};
  }

 private:
  u32 token_tiles_;
};

}  // namespace kernels
