#include "formats/weight/slicing.hpp"

#include "formats/weight/codes.hpp"
#include "formats/weight/packing.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// What a message calls the weight's pattern and quant.
std::string form_of(const WeightInfo& info) {
  return info.quant.is_none() ? info.pattern.text() : info.pattern.text() + " and " + info.quant.text(info.dtype);
}

void require_sliceable(IndexRange range, int64_t size, int64_t step, std::string_view what, const WeightInfo& info) {
  if (range.first < 0 || range.first >= range.end || range.end > size) {
    fail("cannot take {} {} to {}: a slice is not empty, and lies within the weight's {}", what, range.first, range.end,
         size);
  }
  if (range.first % step != 0) {
    fail("cannot take {} from {}: under {} a slice starts at a multiple of {}", what, range.first, form_of(info), step);
  }
}

/// The positions of the groups that start at `first_column`, for a slice of `info`.
SharedBytes positions_from(const PackedWeight& weight, int64_t first_column, const WeightInfo& info) {
  const Pattern& pattern = info.pattern;
  const int64_t group_values = int64_t{pattern.keep} * pattern.grain_columns;
  const int64_t first_value = first_column / pattern.group * pattern.keep;
  std::vector<std::byte> positions(info.position_rows() * info.position_row_bytes());
  parallel_runs(info.position_rows(), bands_per_task(weight.info), [&](int64_t first_band, int64_t end_band) {
    ColumnReader reader(weight);
    std::vector<GrainMask> groups;
    for (int64_t band = first_band; band < end_band; ++band) {
      const auto columns = reader.columns(band * pattern.grain_rows).subspan(first_value, info.values_per_row());
      groups.assign(info.groups_per_row(), 0);
      for (int64_t i = 0; i < std::ssize(columns); i += pattern.grain_columns) {
        groups[i / group_values] |= GrainMask{1} << (columns[i] / pattern.grain_columns % pattern.group);
      }
      write_positions(pattern, groups, positions.data() + band * info.position_row_bytes());
    }
  });
  return SharedBytes::own(std::move(positions));
}

/// Codes cannot go through a dense matrix, so this copies whole groups of the pattern.
PackedWeight quantised_columns_of(const PackedWeight& weight, IndexRange columns) {
  const WeightInfo& whole = weight.info;
  if (columns.first == 0 && columns.end == whole.k) return weight;
  if (whole.quant.group_ids) fail("cannot take some columns of a weight with group-ids: its groups are scattered");
  const int64_t step = int64_t{whole.pattern.group} * whole.pattern.grain_columns;
  if (columns.end != whole.k && columns.end % step != 0) {
    fail("cannot take columns up to {}: under {} a slice ends at a multiple of {}", columns.end, form_of(whole), step);
  }
  PackedWeight slice{.info = whole, .input_scale = weight.input_scale};
  WeightInfo& info = slice.info;
  info.k = columns.end - columns.first;
  slice.positions = positions_from(weight, columns.first, info);

  const int64_t first_value = columns.first / whole.pattern.group * whole.pattern.keep;
  std::vector<std::byte> values(info.n * info.value_row_bytes());
  std::vector<float> codes(first_value + info.values_per_row());
  std::vector<Scaling> scalings;
  ScaleTables tables(info);
  for (int64_t row = 0; row < info.n; ++row) {
    read_values(weight, row, codes);
    info.quant.weights->encode(std::span(codes).subspan(first_value), values.data() + row * info.value_row_bytes());
    read_scalings(weight, row, scalings);
    tables.write(info.scale_row(row),
                 std::span(scalings).subspan(scale_column(weight, columns.first), info.scale_columns()));
  }
  slice.values = SharedBytes::own(std::move(values));
  tables.move_to(slice);
  return slice;
}

PackedWeight columns_of(const PackedWeight& weight, IndexRange columns) {
  WeightInfo info = weight.info;
  info.k = columns.end - columns.first;
  const int element = size_of(info.dtype);
  const std::vector<std::byte> whole = unpack_weight(weight);
  std::vector<std::byte> part(info.dense_bytes());
  for (int64_t row = 0; row < info.n; ++row) {
    std::copy_n(&whole[(row * weight.info.k + columns.first) * element], info.k * element,
                &part[row * info.k * element]);
  }
  return pack_weight(part, info, "the slice");
}

bool can_follow(const PackedWeight& weight, const PackedWeight& before) {
  WeightInfo like = before.info;
  like.n = weight.info.n;
  const auto agrees = [&](const WeightPart& part) {
    return part.rows_covered > 0 || std::ranges::equal((weight.*part.bytes).bytes, (before.*part.bytes).bytes);
  };
  return like == weight.info && before.info.n % row_step(like) == 0 && std::ranges::all_of(parts_of(like), agrees);
}

}  // namespace

PackedWeight rows_of(const PackedWeight& weight, IndexRange rows) {
  PackedWeight slice = weight;
  slice.info.n = rows.end - rows.first;
  for (const WeightPart& part : parts_of(slice.info)) {
    std::span<const std::byte>& bytes = (slice.*part.bytes).bytes;
    bytes = bytes.subspan(part.offset_of(rows.first), part.size_in_bytes());
  }
  return slice;
}

PackedWeight slice_weight(const PackedWeight& weight, IndexRange rows, IndexRange columns) {
  const Pattern& pattern = weight.info.pattern;
  require_sliceable(rows, weight.info.n, row_step(weight.info), "rows", weight.info);
  if (weight.info.permuted) {
    if (columns.first == 0 && columns.end == weight.info.k) return rows_of(weight, rows);
    fail("cannot take some columns of a permuted weight, since its groups are scattered; slice before pruning");
  }
  require_sliceable(columns, weight.info.k, column_step(weight.info), "columns", weight.info);
  if (!weight.info.quant.is_none()) return quantised_columns_of(rows_of(weight, rows), columns);

  const WeightInfo info{rows.end - rows.first, columns.end - columns.first, weight.info.dtype, pattern};
  std::vector<std::byte> values(info.n * info.value_row_bytes());
  std::vector<std::byte> positions(info.position_rows() * info.position_row_bytes());
  // Only a few rows are dense at a time.
  parallel_runs(info.n, rows_per_task(weight.info), [&](int64_t first, int64_t end) {
    const PackedWeight slab = columns_of(rows_of(weight, {rows.first + first, rows.first + end}), columns);
    std::ranges::copy(slab.values.bytes, values.data() + first * info.value_row_bytes());
    std::ranges::copy(slab.positions.bytes, positions.data() + first / pattern.grain_rows * info.position_row_bytes());
  });
  return {info, SharedBytes::own(std::move(values)), SharedBytes::own(std::move(positions))};
}

std::optional<PackedWeight> stack_weights(std::span<const PackedWeight> weights) {
  if (weights.empty()) return std::nullopt;
  PackedWeight whole = weights.front();
  for (size_t i = 1; i < weights.size(); ++i) {
    if (!can_follow(weights[i], weights[i - 1])) return std::nullopt;
    whole.info.n += weights[i].info.n;
  }
  for (const WeightPart& part : parts_of(whole.info)) {
    if (part.rows_covered == 0) continue;
    std::vector<std::byte> bytes;
    bytes.reserve(part.size_in_bytes());
    for (const PackedWeight& weight : weights) {
      const std::span<const std::byte> own = (weight.*part.bytes).bytes;
      bytes.insert(bytes.end(), own.begin(), own.end());
    }
    whole.*part.bytes = SharedBytes::own(std::move(bytes));
  }
  return whole;
}

PackedWeight unstack_weight(const PackedWeight& whole, int64_t first, int64_t n) {
  if (first < 0 || n < 1 || n > whole.info.n - first || first % row_step(whole.info) != 0) {
    fail("a stack of {} rows holds no weight of {} rows from row {}", whole.info.n, n, first);
  }
  PackedWeight weight = rows_of(whole, {first, first + n});
  for (const WeightPart& part : parts_of(weight.info)) {
    const std::span own = (weight.*part.bytes).bytes;
    weight.*part.bytes = SharedBytes::own({own.begin(), own.end()});
  }
  return weight;
}

}  // namespace nmgen
