#include "formats/weight/sparsity.hpp"

#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// A group that is damaged reads as 0, which no valid one is.
void read_metadata(const PackedWeight& weight, int64_t band, std::span<KeptBlocks> groups) {
  const Pattern pattern = weight.info.pattern;
  BitReader reader(weight.metadata.bytes.data() + band * weight.info.metadata_row_bytes());
  if (uses_mask(pattern)) {
    const int lower = std::min(pattern.group, 32);
    for (KeptBlocks& group : groups) {
      KeptBlocks mask = reader.take(lower);
      mask |= reader.take(pattern.group - lower) << lower;
      group = std::popcount(mask) == pattern.keep ? mask : 0;
    }
    return;
  }
  const int bits = index_bits(pattern);
  for (KeptBlocks& group : groups) {
    KeptBlocks mask = 0;
    bool ascending = true;
    for (int i = 0; i < pattern.keep; ++i) {
      const KeptBlocks block = KeptBlocks{1} << reader.take(bits);
      ascending &= block > mask;
      mask |= block;
    }
    group = ascending && mask <= low_bits(pattern.group) ? mask : 0;
  }
}

bool has_bits_from(std::span<const std::byte> bytes, int64_t first_bit) {
  for (int64_t i = first_bit / 8; i < std::ssize(bytes); ++i) {
    if ((bytes[i] >> (i == first_bit / 8 ? first_bit % 8 : 0)) != std::byte{0}) return true;
  }
  return false;
}

/// Only the last group can reach past k.
void check_padding(const PackedWeight& weight, int64_t band, KeptBlocks last_group, std::string_view name) {
  const WeightInfo& info = weight.info;
  const int64_t first_column = (info.groups_per_row() - 1) * width_of(info.pattern);
  std::vector<int64_t> columns;
  list_columns(info.pattern, {&last_group, 1}, columns);
  const int64_t padding = columns.end() - std::ranges::lower_bound(columns, info.k - first_column);
  const int64_t first_row = band * info.pattern.grain_rows;
  for (int64_t row = first_row; row < std::min(info.n, first_row + info.pattern.grain_rows); ++row) {
    const auto bytes = weight.values.bytes.subspan(row * info.value_row_bytes(), info.value_row_bytes());
    if (has_bits_from(bytes, (info.values_per_row() - padding) * info.value_bits())) {
      fail("{} is damaged: row {} has a value beyond its last column; pack the model again", name, row);
    }
  }
}

}  // namespace

kernels::Sparsity sparsity_of(const Pattern& pattern, int64_t k) {
  return {pattern.keep,
          pattern.group,
          pattern.grain_rows,
          pattern.grain_columns,
          metadata_bits(pattern),
          uses_mask(pattern),
          static_cast<int>(WeightInfo{.k = k, .pattern = pattern}.groups_per_row())};
}

int64_t bands_per_task(const WeightInfo& info) {
  constexpr int64_t weights_per_task = 1 << 17;
  return ceil_div(weights_per_task, std::max<int64_t>(1, info.k * info.pattern.grain_rows));
}

void write_metadata(const Pattern& pattern, std::span<const KeptBlocks> groups, std::byte* row) {
  BitWriter writer(row);
  if (uses_mask(pattern)) {
    const int lower = std::min(pattern.group, 32);
    const int upper = pattern.group - lower;
    for (const KeptBlocks mask : groups) {
      writer.put(mask & low_bits(lower), lower);
      writer.put(mask >> lower, upper);
    }
  } else {
    const int bits = index_bits(pattern);
    for (KeptBlocks mask : groups) {
      for (; mask != 0; mask &= mask - 1) writer.put(std::countr_zero(mask), bits);
    }
  }
  writer.finish_byte();
}

void list_columns(const Pattern& pattern, std::span<const KeptBlocks> groups, std::vector<int64_t>& columns) {
  const int width = pattern.grain_columns;
  columns.resize(groups.size() * pattern.keep * width);
  int64_t* column = columns.data();
  int64_t first_block = 0;
  for (KeptBlocks mask : groups) {
    for (; mask != 0; mask &= mask - 1) {
      const int64_t first = (first_block + std::countr_zero(mask)) * width;
      *column++ = first;
      for (int i = 1; i < width; ++i) *column++ = first + i;
    }
    first_block += pattern.group;
  }
}

std::span<const int64_t> inside_row(std::span<const int64_t> columns, int64_t k) {
  return {columns.begin(), std::ranges::lower_bound(columns, k)};
}

std::span<const int64_t> ColumnReader::columns(int64_t row) {
  const Pattern& pattern = weight_.info.pattern;
  const int64_t band = pattern.has_groups() ? row / pattern.grain_rows : 0;
  if (band != band_) {
    read_metadata(weight_, band, groups_);
    list_columns(pattern, groups_, columns_);
    band_ = band;
  }
  return columns_;
}

void check_metadata(const PackedWeight& weight, std::string_view name) {
  const WeightInfo& info = weight.info;
  if (info.k == 0) return;
  parallel_runs(info.bands(), bands_per_task(info), [&](int64_t first_band, int64_t end_band) {
    std::vector<KeptBlocks> groups(info.pattern.has_groups() ? info.groups_per_row() : 1);  // Others have no bits.
    for (int64_t band = first_band; band < end_band; ++band) {
      read_metadata(weight, band, groups);
      if (const auto damaged = std::ranges::find(groups, 0); damaged != groups.end()) {
        fail("{} is damaged: the positions of row {}, group {} are not valid for {}; pack the model again", name,
             band * info.pattern.grain_rows, damaged - groups.begin(), info.pattern.text());
      }
      check_padding(weight, band, groups.back(), name);
    }
  });
}

}  // namespace nmgen
