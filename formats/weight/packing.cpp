#include "formats/weight/packing.hpp"

#include "formats/numbers/codecs.hpp"
#include "formats/weight/codes.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

template <class Index>
void gather(DType dtype, const std::byte* row, std::span<const Index> columns, std::byte* values) {
  with_element(dtype, [=]<class Element>(Element) {
    for (int64_t i = 0; i < std::ssize(columns); ++i) {
      store(values, i, without_negative_zero(load<typename Element::Bits>(row, columns[i])));
    }
  });
}

/// Puts the `bits(i)` of each stored column in the caller's column of `row`.
template <class Bits>
void scatter(const PackedWeight& weight, std::span<const int64_t> columns, std::byte* row, Bits bits) {
  const auto put = [&](auto place) {
    for (int64_t i = 0; i < std::ssize(columns); ++i) store(row, place(columns[i]), without_negative_zero(bits(i)));
  };
  weight.info.permuted ? put([&](int64_t column) { return callers_column(weight, column); }) : put(std::identity{});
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

/// One bit for each block of the band, then at least a word of zeros.
std::vector<uint64_t> block_occupancy(const DenseRows& band) {
  const WeightInfo& info = band.info;
  std::vector<uint64_t> columns = band.non_zero_columns();
  if (info.pattern.grain_columns == 1) return columns;

  std::vector<uint64_t> blocks(columns.size());
  for (int64_t word = 0; word < std::ssize(columns); ++word) {
    for (uint64_t bits = columns[word]; bits != 0; bits &= bits - 1) {
      const int64_t block = (word * 64 + std::countr_zero(bits)) / info.pattern.grain_columns;
      blocks[block / 64] |= uint64_t{1} << (block % 64);
    }
  }
  return blocks;
}

/// The 64 bits that start at bit `first`.
uint64_t bits_from(const uint64_t* bits, uint64_t first) {
  const uint64_t shift = first % 64;
  return bits[first / 64] >> shift | bits[first / 64 + 1] << 1 << (63 - shift);
}

[[noreturn]] void fail_at_group(const DenseRows& band, int64_t group, KeptBlocks occupied) {
  const WeightInfo& info = band.info;
  const int64_t width = int64_t{info.pattern.group} * info.pattern.grain_columns;
  const std::string rows = info.n == 1 ? fmt::format("row {}", band.first_row)
                                       : fmt::format("rows {} to {}", band.first_row, band.first_row + info.n - 1);
  const bool has_blocks = info.pattern.grain_rows * info.pattern.grain_columns > 1;
  fail("{} is not {}: {}, columns {} to {} hold {} non-zero {}; prune it, or name a pattern that it fits", band.name,
       info.pattern.text(), rows, group * width, std::min(info.k, (group + 1) * width) - 1, std::popcount(occupied),
       has_blocks ? "grains" : "weights");
}

}  // namespace

SharedBytes read_rows(const ReadRows& read, int64_t first, int64_t end, int64_t row_bytes) {
  constexpr int64_t task_bytes = 1 << 19;
  const size_t size = (end - first) * row_bytes;
  if (size == 0) return {};
  // Left uninitialised, so that each thread faults in its own pages.
  const std::shared_ptr<std::byte[]> buffer(new std::byte[size]);
  parallel_runs(end - first, ceil_div(task_bytes, row_bytes),
                [&](int64_t from, int64_t to) { read(first + from, first + to, buffer.get() + from * row_bytes); });
  return {{buffer.get(), size}, buffer};
}

DenseRows DenseRows::slice(int64_t first, int64_t end) const {
  return {decode ? read_rows(decode, first, end, info.dense_row_bytes()) : SharedBytes{{row(first), row(end)}},
          {end - first, info.k, info.dtype, info.pattern},
          name,
          first_row + first};
}

DenseRows DenseRows::permuted(const Permutation& permutation) const {
  return {{}, info, name, first_row, [this, &permutation](int64_t first, int64_t end, std::byte* out) {
            const DenseRows rows = slice(first, end);
            for (int64_t i = 0; i < rows.info.n; ++i)
              gather(info.dtype, rows.row(i), std::span(permutation), out + i * info.dense_row_bytes());
          }};
}

std::vector<uint64_t> DenseRows::non_zero_columns() const {
  std::vector<uint64_t> bits(ceil_div(info.k, 64) + 1);
  with_element(info.dtype, [&, k = info.k]<class Element>(Element) {
    using Bits = typename Element::Bits;
    for (int64_t index = 0; index < info.n; ++index) {
      const std::byte* weights = row(index);
      for (int64_t word = 0; word < k / 64; ++word)
        bits[word] |= non_zero_word<Bits>(weights + word * 64 * sizeof(Bits));
      for (int64_t i = k / 64 * 64; i < k; ++i) bits[k / 64] |= uint64_t{!is_zero(load<Bits>(weights, i))} << (i % 64);
    }
  });
  return bits;
}

void occupied_blocks(const DenseRows& band, std::span<KeptBlocks> groups) {
  const Pattern pattern = band.info.pattern;
  const std::vector<uint64_t> occupancy = block_occupancy(band);
  for (int64_t group = 0; group < std::ssize(groups); ++group) {
    KeptBlocks mask = bits_from(occupancy.data(), group * pattern.group) & low_bits(pattern.group);
    int spare = pattern.keep;
    for (KeptBlocks rest = mask; rest != 0; rest &= rest - 1) --spare;
    if (spare < 0) fail_at_group(band, group, mask);
    for (; spare > 0; --spare) mask |= mask + 1;  // The lowest block that is still free.
    groups[group] = mask;
  }
}

PackedWeight pack_rows(const DenseRows& rows, ChooseBlocks& choose) {
  const WeightInfo& info = rows.info;
  if (!info.quant.is_none()) fail("{} must be packed first, and quantised afterwards", rows.name);
  if (info.n < 0 || info.k < 0 || std::ssize(rows.values.bytes) != info.dense_bytes()) {
    fail("{} has {} bytes, but {}x{} {} values take {}", rows.name, rows.values.bytes.size(), info.n, info.k,
         name_of(info.dtype), info.dense_bytes());
  }
  const WeightBuilder builder({info});
  parallel_runs(info.bands(), bands_per_task(info), [&](int64_t first_band, int64_t end_band) {
    std::vector<KeptBlocks> groups(info.groups_per_row());
    std::vector<int64_t> columns;
    for (int64_t index = first_band; index < end_band; ++index) {
      const DenseRows band = rows.band(index);
      choose(band, groups);
      write_metadata(info.pattern, groups, builder.metadata(index));
      list_columns(info.pattern, groups, columns);
      for (int64_t row = 0; row < band.info.n; ++row) {
        gather(info.dtype, band.row(row), inside_row(columns, info.k),
               builder.values(index * info.pattern.grain_rows + row));
      }
    }
  });
  return builder.weight();
}

PackedWeight pack_weight(std::span<const std::byte> dense, const WeightInfo& info, std::string_view name) {
  return pack_rows({{dense}, info, name}, occupied_blocks);
}

std::vector<std::byte> unpack_weight(const PackedWeight& weight) {
  const WeightInfo& info = weight.info;
  std::vector<std::byte> dense(info.dense_bytes());
  const auto dense_row = [&](int64_t row) { return dense.data() + row * info.dense_row_bytes(); };
  with_element(info.dtype, [&]<class Element>(Element) {
    if (!info.quant.is_none()) {
      return for_each_decoded_row(weight, [&](int64_t row, const DecodedRow& decoded) {
        scatter(weight, decoded.columns, dense_row(row),
                [values = decoded.values](int64_t i) { return Element::from_float(static_cast<float>(values[i])); });
      });
    }
    // This copies bits, so that a NaN keeps its own.
    parallel_runs(info.n, rows_per_task(info), [&](int64_t first_row, int64_t end_row) {
      ColumnReader reader(weight);
      for (int64_t row = first_row; row < end_row; ++row) {
        scatter(weight, inside_row(reader.columns(row), info.k), dense_row(row),
                [values = weight.row_of_values(row)](int64_t i) { return load<typename Element::Bits>(values, i); });
      }
    });
  });
  return dense;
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
