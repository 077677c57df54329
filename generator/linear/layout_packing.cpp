// `to_layout` and `from_layout`.
#include <algorithm>
#include <array>
#include <optional>

#include "formats/numbers/codecs.hpp"
#include "formats/weight/sparsity.hpp"
#include "generator/linear/band_packing.hpp"
#include "generator/linear/coded_atoms.hpp"
#include "generator/linear/scale_packing.hpp"
#include "generator/linear/weight_layout.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

using kernels::AtomLayout;
using kernels::RecordLayout;

/// Both layouts are a grid of tiles: strips of rows, by steps of k.
struct Grid {
  int rows;
  int steps;
  int step_groups;
  int tile_bytes;

  int64_t strips(const WeightInfo& info) const { return layout_rows(info) / rows; }
  int64_t strip_bytes() const { return int64_t{steps} * tile_bytes; }
};

Grid grid_of(const WeightInfo& info) {
  if (is_in_atoms(info)) {
    const AtomLayout layout = atom_layout(info);
    return {AtomLayout::rows, layout.steps(), layout.columns() / info.pattern.group, layout.atom_bytes()};
  }
  const RecordLayout layout = record_layout(info);
  return {RecordLayout::rows, layout.stored_steps(), layout.groups, layout.chunk_bytes()};
}

/// One row in the portable form, but as long as the layout's rows. Padding is zeros at valid positions.
struct PaddedRow {
  std::vector<std::byte> values;
  std::vector<std::byte> positions;

  PaddedRow(const WeightInfo& info, const Grid& grid) {
    const Pattern& pattern = info.pattern;
    const int64_t groups = int64_t{grid.steps} * grid.step_groups;
    constexpr int margin = sizeof(uint64_t);  // Pieces are read and written through 64 bits.
    values.resize(groups * pattern.keep * pattern.grain_columns * info.value_bits() / 8 + margin);
    positions.resize(ceil_div(groups * position_bits(pattern), 8) + margin);
    write_positions(pattern, std::vector<GrainMask>(groups, low_bits(pattern.keep)), positions.data());
  }
};

/// Calls `move(row_bytes, first_bit, bits, offset, piece)` for each piece of a row: where it is in `padded`, where it
/// is in its strip, and a value of its type there. Packing and unpacking differ only in `move`.
template <class Move>
void for_each_piece(const AtomLayout layout, PaddedRow& padded, int row, Move move) {
  std::array<int, 32> word_offsets{};
  const int words = layout.is_coded() ? 0 : layout.values_per_row() * layout.value_bits / 32;  // Codes have CodedAtoms.
  for (int word = 0; word < words; ++word)
    word_offsets[word] = layout.value_bit(row, word * 32 / layout.value_bits) / 8;
  for (int64_t step = 0; step < layout.steps(); ++step) {
    const int64_t atom = layout.atom_offset(0, static_cast<int>(step));
    for (int word = 0; word < words; ++word) {
      move(padded.values.data(), 32 * (step * words + word), 32, atom + word_offsets[word], uint32_t{});
    }
    const int parts = 4 * layout.metadata_words();
    for (int part = 0; part < parts; ++part) {
      move(padded.positions.data(), 16 * (parts * step + part), 16, atom + layout.metadata_offset(row, part),
           uint16_t{});
    }
  }
}

template <class Move>
void for_each_piece(const RecordLayout layout, PaddedRow& padded, int row, Move move) {
  for (int64_t step = 0; step < layout.stored_steps(); ++step) {
    const int64_t chunk = layout.chunk_offset(0, static_cast<int>(step));
    int word = 0;
    const auto move_words = [&](std::vector<std::byte>& bytes, int bits) {
      for (int done = 0; done < bits; done += 32) {
        move(bytes.data(), step * bits + done, std::min(32, bits - done), chunk + layout.word_offset(row, word++),
             uint32_t{});
      }
    };
    move_words(padded.values, layout.values() * layout.value_bits);
    move_words(padded.positions, layout.groups * layout.position_bits);
  }
}

template <class Move>
void for_each_piece(const WeightInfo& info, PaddedRow& padded, int row, Move move) {
  is_in_atoms(info) ? for_each_piece(atom_layout(info), padded, row, move)
                    : for_each_piece(record_layout(info), padded, row, move);
}

uint64_t read_bits(const std::byte* bytes, int64_t first_bit, int bits) {
  return load<uint64_t>(bytes + first_bit / 8, 0) >> first_bit % 8 & low_bits(bits);
}

void write_bits(std::byte* bytes, int64_t first_bit, int bits, uint64_t field) {
  std::byte* at = bytes + first_bit / 8;
  store(at, 0, (load<uint64_t>(at, 0) & ~(low_bits(bits) << first_bit % 8)) | field << first_bit % 8);
}

/// Copies a row's positions, and leaves the rest of the last byte as it was.
void copy_positions(const WeightInfo& info, const std::byte* from, std::byte* to) {
  const int64_t bits = info.groups_per_row() * position_bits(info.pattern);
  std::copy_n(from, bits / 8, to);
  if (bits % 8 == 0) return;
  const auto mask = static_cast<std::byte>(low_bits(bits % 8));
  to[bits / 8] = (from[bits / 8] & mask) | (to[bits / 8] & ~mask);
}

std::optional<CodedAtoms> coded_atoms_of(const WeightInfo& info, std::span<const int32_t> columns) {
  if (!is_in_atoms(info) || !atom_layout(info).is_coded()) return std::nullopt;
  return CodedAtoms(info, columns);
}

}  // namespace

std::vector<std::byte> to_layout(const PackedWeight& weight, bool gated) {
  const WeightInfo whole = laid_out(weight.info, gated);
  const WeightInfo info = condensed(whole);
  const Grid grid = grid_of(info);
  const PaddedRow empty(info, grid);
  const std::vector<int32_t> columns = atom_columns(weight);
  const std::optional<CodedAtoms> coded = coded_atoms_of(info, columns);
  std::vector<std::byte> bytes(layout_bytes(whole));
  parallel_for(grid.strips(info), [&](int64_t strip) {
    std::byte* to = bytes.data() + strip * grid.strip_bytes();
    PaddedRow padded = empty;
    for (int row = 0; row < grid.rows; ++row) {
      if (strip * grid.rows + row < info.n) {
        const int64_t source = source_row(info, gated, strip * grid.rows + row);
        const int64_t band = source / weight.info.pattern.grain_rows;
        std::copy_n(weight.values.bytes.data() + source * info.value_row_bytes(), info.value_row_bytes(),
                    padded.values.data());
        copy_positions(info, weight.positions.bytes.data() + band * info.position_row_bytes(), padded.positions.data());
        if (coded) coded->write(to, row, padded.values.data(), padding_code(weight, source));
      } else {
        padded = empty;
      }
      for_each_piece(info, padded, row, [to](const std::byte* from, int64_t first, int bits, int64_t at, auto piece) {
        store(to + at, 0, static_cast<decltype(piece)>(read_bits(from, first, bits)));
      });
    }
  });
  if (is_in_bands(whole)) write_band_table(weight, bytes);
  write_scales(weight, gated, columns, bytes);
  return bytes;
}

PackedWeight from_layout(std::span<const std::byte> bytes, const WeightInfo& given, bool gated) {
  const WeightInfo whole = laid_out(given, gated);
  const WeightInfo info = condensed(whole);
  const Grid grid = grid_of(info);
  PackedWeight weight{given};
  read_scales(bytes, gated, weight);
  const std::vector<int32_t> columns = atom_columns(weight);
  const std::optional<CodedAtoms> coded = coded_atoms_of(info, columns);
  std::vector<std::byte> values(info.n * info.value_row_bytes());
  std::vector<std::byte> positions(given.position_rows() * info.position_row_bytes());
  parallel_for(grid.strips(info), [&](int64_t strip) {
    const std::byte* from = bytes.data() + strip * grid.strip_bytes();
    PaddedRow padded(info, grid);
    for (int row = 0; row < grid.rows && strip * grid.rows + row < info.n; ++row) {
      for_each_piece(info, padded, row, [from](std::byte* own, int64_t first, int bits, int64_t at, auto piece) {
        write_bits(own, first, bits, load<decltype(piece)>(from + at, 0));
      });
      const int64_t source = source_row(info, gated, strip * grid.rows + row);
      std::byte* to = values.data() + source * info.value_row_bytes();
      std::copy_n(padded.values.data(), info.value_row_bytes(), to);
      if (coded) coded->read(from, row, to);
      if (source % given.pattern.grain_rows != 0) continue;
      const int64_t band = source / given.pattern.grain_rows;
      copy_positions(info, padded.positions.data(), positions.data() + band * info.position_row_bytes());
    }
  });
  weight.values = SharedBytes::own(std::move(values));
  weight.positions = is_in_bands(whole) ? read_band_table(bytes, whole) : SharedBytes::own(std::move(positions));
  return weight;
}

}  // namespace nmgen
