#include "layouts/strips.hpp"

#include <algorithm>

#include "formats/weight/sparsity.hpp"
#include "support/bytes.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

uint64_t read_bits(const std::byte* bytes, int64_t first_bit, int bits) {
  return load<uint64_t>(bytes + first_bit / 8, 0) >> first_bit % 8 & low_bits(bits);
}

void write_bits(std::byte* bytes, int64_t first_bit, int bits, uint64_t field) {
  std::byte* at = bytes + first_bit / 8;
  store(at, 0, (load<uint64_t>(at, 0) & ~(low_bits(bits) << first_bit % 8)) | field << first_bit % 8);
}

/// Copies a row's positions, and leaves the rest of the last byte as it was.
void copy_positions(const WeightInfo& info, const std::byte* from, std::byte* to) {
  const int64_t bits = info.groups_per_row() * metadata_bits(info.pattern);
  std::copy_n(from, bits / 8, to);
  if (bits % 8 == 0) return;
  const auto mask = static_cast<std::byte>(low_bits(bits % 8));
  to[bits / 8] = (from[bits / 8] & mask) | (to[bits / 8] & ~mask);
}

}  // namespace

/// One row in the portable form, but as long as the layout's rows. Padding is zeros at valid positions.
struct StripLayout::PaddedRow {
  std::vector<std::byte> values;
  std::vector<std::byte> positions;

  explicit PaddedRow(const Grid& grid) {
    const Pattern& pattern = grid.matrix.pattern;
    const int64_t groups = int64_t{grid.steps} * grid.step_groups;
    constexpr int margin = sizeof(uint64_t);  // Pieces are read and written through 64 bits.
    values.resize(groups * pattern.keep * pattern.grain_columns * grid.matrix.value_bits() / 8 + margin);
    positions.resize(ceil_div(groups * metadata_bits(pattern), 8) + margin);
    write_metadata(pattern, std::vector<KeptBlocks>(groups, low_bits(pattern.keep)), positions.data());
  }

  /// Calls `move(bytes, first_bit, bits, offset, word)` for each piece: where it is here, where it is in its strip, and
  /// a value of its type there. Writing and reading differ only in `move`.
  template <class Move>
  void for_each_piece(const Grid& grid, int row, Move move) {
    const auto move_all = [&](std::byte* bytes, std::span<const Piece> pieces, auto word) {
      int64_t first_bit = 0;
      for (int64_t step = 0, steps = grid.steps, tile_bytes = grid.tile_bytes; step < steps; ++step) {
        for (const auto [bits, offset] : pieces) {
          move(bytes, first_bit, bits, step * tile_bytes + offset, word);
          first_bit += bits;
        }
      }
    };
    move_all(values.data(), grid.values[row], uint32_t{});
    grid.metadata_piece_bytes == 2 ? move_all(positions.data(), grid.metadata[row], uint16_t{})
                                   : move_all(positions.data(), grid.metadata[row], uint32_t{});
  }
};

void StripLayout::write_strips(const PackedWeight& weight, std::span<std::byte> bytes, const Write& also) const {
  const Grid grid = this->grid();
  const WeightInfo& info = grid.matrix;
  const PaddedRow empty(grid);
  parallel_for(grid.strips, [&](int64_t strip) {
    std::byte* to = bytes.data() + strip * grid.steps * grid.tile_bytes;
    PaddedRow padded = empty;
    for (int row = 0; row < strip_rows; ++row) {
      if (strip * strip_rows + row < info.n) {
        const int64_t source = source_row(strip * strip_rows + row);
        const int64_t band = source / weight.info.pattern.grain_rows;
        std::copy_n(weight.values.bytes.data() + source * info.value_row_bytes(), info.value_row_bytes(),
                    padded.values.data());
        copy_positions(info, weight.metadata.bytes.data() + band * info.metadata_row_bytes(), padded.positions.data());
        if (also) also(to, row, source, padded.values.data());
      } else {
        padded = empty;
      }
      padded.for_each_piece(grid, row, [to](const std::byte* from, int64_t first, int bits, int64_t at, auto word) {
        store(to + at, 0, static_cast<decltype(word)>(read_bits(from, first, bits)));
      });
    }
  });
}

void StripLayout::read_strips(std::span<const std::byte> bytes, PackedWeight& weight, const Read& also) const {
  const Grid grid = this->grid();
  const WeightInfo& info = grid.matrix;
  const int band_rows = weight.info.pattern.grain_rows;
  std::vector<std::byte> values(info.n * info.value_row_bytes());
  std::vector<std::byte> positions(weight.info.bands() * info.metadata_row_bytes());
  parallel_for(grid.strips, [&](int64_t strip) {
    const std::byte* from = bytes.data() + strip * grid.steps * grid.tile_bytes;
    PaddedRow padded(grid);
    for (int row = 0; row < strip_rows && strip * strip_rows + row < info.n; ++row) {
      padded.for_each_piece(grid, row, [from](std::byte* own, int64_t first, int bits, int64_t at, auto word) {
        write_bits(own, first, bits, load<decltype(word)>(from + at, 0));
      });
      const int64_t source = source_row(strip * strip_rows + row);
      std::byte* to = values.data() + source * info.value_row_bytes();
      std::copy_n(padded.values.data(), info.value_row_bytes(), to);
      if (also) also(from, row, to);
      if (source % band_rows != 0) continue;
      copy_positions(info, padded.positions.data(), positions.data() + source / band_rows * info.metadata_row_bytes());
    }
  });
  weight.values = SharedBytes::own(std::move(values));
  weight.metadata = SharedBytes::own(std::move(positions));
}

}  // namespace nmgen
