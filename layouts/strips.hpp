// What atoms and records have in common. Both are a grid of tiles, strips of 16 rows by steps of k, and each row of a
// tile is a few pieces of the portable row.
#pragma once

#include <functional>

#include "layouts/layout.hpp"

namespace nmgen {

class StripLayout : public Layout {
 protected:
  static constexpr int strip_rows = 16;

  /// Up to 32 bits that follow the last piece's, and where they lie in a tile.
  struct Piece {
    int bits;
    int offset;
  };

  struct Grid {
    WeightInfo matrix;  ///< What is stored: the weight, or what is left of it once condensed.
    int64_t strips;
    int steps;
    int step_groups;
    int tile_bytes;
    int metadata_piece_bytes;  ///< A piece of values takes four.
    std::array<std::vector<Piece>, strip_rows> values;
    std::array<std::vector<Piece>, strip_rows> metadata;
  };

  using Layout::Layout;

  virtual Grid grid() const = 0;

  /// `also(strip, row, source, values)` follows each row of the weight, for values that no piece moves.
  using Write = std::function<void(std::byte*, int, int64_t, const std::byte*)>;
  void write_strips(const PackedWeight& weight, std::span<std::byte> bytes, const Write& also = {}) const;

  /// `also(strip, row, values)` is its inverse.
  using Read = std::function<void(const std::byte*, int, std::byte*)>;
  void read_strips(std::span<const std::byte> bytes, PackedWeight& weight, const Read& also = {}) const;

 private:
  struct PaddedRow;
};

}  // namespace nmgen
