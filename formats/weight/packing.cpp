#include "formats/weight/packing.hpp"

#include "formats/numbers/codecs.hpp"
#include "formats/weight/codes.hpp"
#include "formats/weight/permutation.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

void gather(DType dtype, const std::byte* row, std::span<const int64_t> columns, std::byte* values) {
  with_element(dtype, [=]<class Element>(Element) {
    for (int64_t i = 0; i < std::ssize(columns); ++i) {
      store(values, i, without_negative_zero(load<typename Element::Bits>(row, columns[i])));
    }
  });
}

void scatter(DType dtype, const std::byte* values, std::span<const int64_t> columns, std::byte* row) {
  with_element(dtype, [=]<class Element>(Element) {
    for (int64_t i = 0; i < std::ssize(columns); ++i) {
      store(row, columns[i], without_negative_zero(load<typename Element::Bits>(values, i)));
    }
  });
}

void scatter(DType dtype, const DecodedRow& decoded, std::byte* row) {
  with_element(dtype, [&]<class Element>(Element) {
    for (size_t i = 0; i < decoded.columns.size(); ++i) {
      store(row, decoded.columns[i], without_negative_zero(Element::from_float(static_cast<float>(decoded.values[i]))));
    }
  });
}

/// One bit for each of 64 elements. The first loop is vectorised, and the product gathers eight flags at once.
template <class Bits>
uint64_t non_zero_word(const std::byte* elements) {
  std::array<std::byte, 64> flags;
  for (int i = 0; i < 64; ++i) flags[i] = static_cast<std::byte>(!is_zero(load<Bits>(elements, i)));
  uint64_t word = 0;
  for (int i = 0; i < 8; ++i) word |= (load<uint64_t>(flags.data(), i) * 0x0102040810204080 >> 56) << (8 * i);
  return word;
}

/// One bit for each grain of the band, then at least a word of zeros.
std::vector<uint64_t> grain_occupancy(const DenseRows& band) {
  const WeightInfo& info = band.info;
  std::vector<uint64_t> columns(ceil_div(info.k, 64) + 1);
  for (int64_t row = 0; row < info.n; ++row) mark_non_zeros(band.row(row), info.k, info.dtype, columns);
  if (info.pattern.grain_columns == 1) return columns;

  std::vector<uint64_t> grains(columns.size());
  for (int64_t word = 0; word < std::ssize(columns); ++word) {
    for (uint64_t bits = columns[word]; bits != 0; bits &= bits - 1) {
      const int64_t grain = (word * 64 + std::countr_zero(bits)) / info.pattern.grain_columns;
      grains[grain / 64] |= uint64_t{1} << (grain % 64);
    }
  }
  return grains;
}

/// The 64 bits that start at bit `first`.
uint64_t bits_from(const uint64_t* bits, uint64_t first) {
  const uint64_t shift = first % 64;
  return bits[first / 64] >> shift | bits[first / 64 + 1] << 1 << (63 - shift);
}

[[noreturn]] void fail_at_group(const DenseRows& band, int64_t group, GrainMask occupied) {
  const WeightInfo& info = band.info;
  const int64_t width = int64_t{info.pattern.group} * info.pattern.grain_columns;
  const std::string rows = info.n == 1 ? fmt::format("row {}", band.first_row)
                                       : fmt::format("rows {} to {}", band.first_row, band.first_row + info.n - 1);
  const bool has_grains = info.pattern.grain_rows * info.pattern.grain_columns > 1;
  fail("{} is not {}: {}, columns {} to {} hold {} non-zero {}; prune it, or name a pattern that it fits", band.name,
       info.pattern.text(), rows, group * width, std::min(info.k, (group + 1) * width) - 1, std::popcount(occupied),
       has_grains ? "grains" : "weights");
}

}  // namespace

PackedWeight pack_rows(const DenseRows& rows, ChooseGrains& choose) {
  const WeightInfo& info = rows.info;
  if (!info.quant.is_none()) fail("{} must be packed first, and quantised afterwards", rows.name);
  if (info.n < 0 || info.k < 0 || std::ssize(rows.bytes) != info.dense_bytes()) {
    fail("{} has {} bytes, but {}x{} {} values take {}", rows.name, rows.bytes.size(), info.n, info.k,
         name_of(info.dtype), info.dense_bytes());
  }
  std::vector<std::byte> values(info.n * info.value_row_bytes());
  std::vector<std::byte> positions(info.position_rows() * info.position_row_bytes());
  parallel_runs(info.position_rows(), bands_per_task(info), [&](int64_t first_band, int64_t end_band) {
    std::vector<GrainMask> groups(info.groups_per_row());
    std::vector<int64_t> columns;
    std::byte* next_values = values.data() + first_band * info.pattern.grain_rows * info.value_row_bytes();
    for (int64_t index = first_band; index < end_band; ++index) {
      const DenseRows band = rows.band(index);
      choose(band, groups);
      write_positions(info.pattern, groups, positions.data() + index * info.position_row_bytes());
      list_columns(info.pattern, groups, columns);
      for (int64_t row = 0; row < band.info.n; ++row, next_values += info.value_row_bytes()) {
        gather(info.dtype, band.row(row), inside_row(columns, info.k), next_values);
      }
    }
  });
  return {info, SharedBytes::own(std::move(values)), SharedBytes::own(std::move(positions))};
}

PackedWeight pack_weight(std::span<const std::byte> dense, const WeightInfo& info, std::string_view name) {
  return pack_rows({dense, info, name}, occupied_grains);
}

std::vector<std::byte> unpack_weight(const PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  std::vector<std::byte> dense(info.dense_bytes());
  const size_t row_bytes = info.k * size_of(info.dtype);
  parallel_runs(info.n, rows_per_task(info), [&](int64_t first_row, int64_t end_row) {
    ColumnReader reader(weight);
    RowDecoder decoder(weight);
    for (int64_t row = first_row; row < end_row; ++row) {
      std::byte* dense_row = dense.data() + row * row_bytes;
      if (info.quant.is_none()) {  // Copies bits, so that a NaN keeps its own.
        scatter(info.dtype, weight.values.bytes.data() + row * info.value_row_bytes(),
                inside_row(reader.columns(row), info.k), dense_row);
      } else {
        scatter(info.dtype, decoder.decode(row), dense_row);
      }
      if (info.permuted) restore_columns({dense_row, row_bytes}, weight);
    }
  });
  return dense;
}

void mark_non_zeros(const std::byte* row, int64_t count, DType dtype, std::span<uint64_t> bits) {
  with_element(dtype, [&]<class Element>(Element) {
    using Bits = typename Element::Bits;
    const int64_t whole_words = count / 64;
    for (int64_t word = 0; word < whole_words; ++word)
      bits[word] |= non_zero_word<Bits>(row + word * 64 * sizeof(Bits));
    for (int64_t i = whole_words * 64; i < count; ++i) {
      bits[whole_words] |= uint64_t{!is_zero(load<Bits>(row, i))} << (i % 64);
    }
  });
}

void occupied_grains(const DenseRows& band, std::span<GrainMask> groups) {
  const Pattern pattern = band.info.pattern;
  const std::vector<uint64_t> occupancy = grain_occupancy(band);
  for (int64_t group = 0; group < std::ssize(groups); ++group) {
    GrainMask mask = bits_from(occupancy.data(), group * pattern.group) & low_bits(pattern.group);
    int spare = pattern.keep;
    for (GrainMask rest = mask; rest != 0; rest &= rest - 1) --spare;
    if (spare < 0) fail_at_group(band, group, mask);
    for (; spare > 0; --spare) mask |= mask + 1;  // The lowest grain that is still free.
    groups[group] = mask;
  }
}

std::vector<std::byte> transpose(std::span<const std::byte> matrix, int64_t rows, int64_t columns, DType dtype) {
  constexpr int64_t tile = 32;  // Its cache lines are used up before they are evicted.
  std::vector<std::byte> result(matrix.size());
  with_element(dtype, [&]<class Element>(Element) {
    parallel_runs(columns, tile, [=, out = result.data()](int64_t first_column, int64_t end_column) {
      for (int64_t first_row = 0; first_row < rows; first_row += tile) {
        for (int64_t column = first_column; column < end_column; ++column) {
          for (int64_t row = first_row; row < std::min(rows, first_row + tile); ++row) {
            store(out, column * rows + row, load<typename Element::Bits>(matrix.data(), row * columns + column));
          }
        }
      }
    });
  });
  return result;
}

}  // namespace nmgen
