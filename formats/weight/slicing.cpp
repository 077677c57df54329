#include "formats/weight/slicing.hpp"

#include "formats/weight/codes.hpp"
#include "formats/weight/packing.hpp"
#include "formats/weight/unstructured.hpp"
#include "formats/weight/wide_rows.hpp"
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

/// It shares the weight's bytes. The rows start at a multiple of its `row_step`.
PackedWeight rows_of(const PackedWeight& weight, IndexRange rows) {
  PackedWeight slice = weight;
  slice.info.n = rows.end - rows.first;
  for (const WeightPart& part : parts_of(slice.info)) {
    std::span<const std::byte>& bytes = (slice.*part.bytes).bytes;
    bytes = bytes.subspan(part.offset_of(rows.first), part.size_in_bytes());
  }
  return slice;
}

/// Codes cannot go through a dense matrix, so this copies whole groups of the pattern.
PackedWeight quantised_columns_of(const PackedWeight& weight, IndexRange columns) {
  WeightInfo info = weight.info;
  info.k = columns.end - columns.first;
  const Pattern& pattern = info.pattern;
  const WeightBuilder slice({.info = info, .input_scale = weight.input_scale});
  const int64_t first_value = columns.first / pattern.group * pattern.keep;
  ColumnReader reader(weight);
  std::vector<float> codes(first_value + info.values_per_row());
  std::vector<Scaling> scalings;
  for (int64_t row = 0; row < info.n; ++row) {
    read_codes(weight, row, codes);
    write_codes(slice, row, std::span(codes).subspan(first_value));
    read_scalings(weight, row, scalings);
    write_scalings(slice, info.scale_row(row),
                   std::span(scalings).subspan(scale_column(weight, columns.first), info.scale_columns()));

    if (!pattern.has_groups() || row % pattern.grain_rows != 0) continue;
    const auto kept = reader.columns(row).subspan(first_value, info.values_per_row());
    std::vector<KeptBlocks> groups(info.groups_per_row());
    for (int64_t i = 0; KeptBlocks & group : groups) {
      for (int block = 0; block < pattern.keep; ++block, i += pattern.grain_columns)
        group |= KeptBlocks{1} << (kept[i] / pattern.grain_columns % pattern.group);
    }
    write_metadata(pattern, groups, slice.metadata(row / pattern.grain_rows));
  }
  return slice.weight();
}

PackedWeight plain_columns_of(const PackedWeight& weight, IndexRange columns) {
  WeightInfo info = weight.info;
  info.k = columns.end - columns.first;
  const std::vector<std::byte> whole = unpack_weight(weight);
  std::vector<std::byte> part(info.dense_bytes());
  for (int64_t row = 0; row < info.n; ++row) {
    std::copy_n(&whole[(row * weight.info.k + columns.first) * size_of(info.dtype)], info.dense_row_bytes(),
                &part[row * info.dense_row_bytes()]);
  }
  return pack_weight(part, info, "the slice");
}

}  // namespace

PackedWeight slice_weight(const PackedWeight& weight, IndexRange rows, IndexRange columns) {
  WeightInfo info = weight.info;
  const bool is_quantised = !info.quant.is_none();
  require_sliceable(rows, info.n, row_step(info), "rows", info);
  if (columns.first == 0 && columns.end == info.k && (info.permuted || is_quantised))
    return with_enough_room(rows_of(weight, rows));
  if (info.permuted)
    fail("cannot take some columns of a permuted weight, since its groups are scattered; slice before pruning");
  require_sliceable(columns, info.k, column_step(info), "columns", info);
  if (info.quant.group_ids) fail("cannot take some columns of a weight with group-ids: its groups are scattered");
  if (const int step = width_of(info.pattern); is_quantised && columns.end != info.k && columns.end % step != 0) {
    fail("cannot take columns up to {}: under {} a slice ends at a multiple of {}", columns.end, form_of(info), step);
  }

  info.n = rows.end - rows.first;
  info.k = columns.end - columns.first;
  const WeightBuilder slice({info});
  // Only a few rows are dense at a time.
  parallel_runs(info.n, round_up(rows_per_task(weight.info), row_step(info)), [&](int64_t first, int64_t end) {
    const PackedWeight slab = rows_of(weight, {rows.first + first, rows.first + end});
    slice.write_rows(first, is_quantised ? quantised_columns_of(slab, columns) : plain_columns_of(slab, columns));
  });
  return with_enough_room(slice.weight());
}

WeightShard covering_shard(const WeightInfo& info, IndexRange rows, IndexRange columns) {
  if (info.permuted || info.quant.group_ids) {
    const auto row_at = [&](int64_t column) { return rows.first + (rows.end - rows.first) * column / info.k; };
    rows = {row_at(columns.first), row_at(columns.end)};
    columns = {0, info.k};
  }
  const int64_t group = width_of(info.pattern);
  return {{rows.first - rows.first % row_step(info), rows.end},
          {columns.first - columns.first % column_step(info), std::min(round_up(columns.end, group), info.k)},
          rows.first};
}

PackedWeight with_row_scales(PackedWeight weight) {
  if (weight.info.quant.scales != ScaleShape::tensor) return weight;
  weight.info.quant.scales = ScaleShape::channel;
  for (SharedBytes* part : {&weight.scales, &weight.zero_points}) {
    std::vector<std::byte> bytes;
    for (int64_t row = 0; row < weight.info.n; ++row) bytes.insert(bytes.end(), part->bytes.begin(), part->bytes.end());
    *part = SharedBytes::own(std::move(bytes));
  }
  return weight;
}

std::string stacking_obstacle(const PackedLayer& first, const PackedLayer& second, bool gated,
                              std::string_view first_name, std::string_view second_name) {
  const auto differ = [&](SharedBytes PackedWeight::*part) {
    return !std::ranges::equal((first.weight.*part).bytes, (second.weight.*part).bytes);
  };
  const auto different = [&](std::string_view what) {
    return fmt::format("{} and {} have different {}, so they must run as two layers", first_name, second_name, what);
  };
  const WeightInfo& info = first.weight.info;
  WeightInfo other = second.weight.info;
  if (!gated) other.n = info.n;
  if (info.pattern.is_unstructured && other.pattern.is_unstructured) other.pattern = info.pattern;

  if (differ(&PackedWeight::permutation)) return different("permutations");
  if (info != other || (gated && first.bias.bytes.size() != second.bias.bytes.size())) {
    return fmt::format("{} and {} must have the same shape, dtype, pattern and quant, and both or neither a bias",
                       first_name, second_name);
  }
  if (info.n % info.pattern.grain_rows != 0) {
    return fmt::format("{} has {} rows, so its last grain of {} would run into {}", first_name, info.n,
                       info.pattern.grain_rows, second_name);
  }
  if (info.quant.scales == ScaleShape::block && info.n % Quant::block_size != 0) {
    return fmt::format("{} has {} rows, so its last block of {} would share a scale with {}", first_name, info.n,
                       Quant::block_size, second_name);
  }
  if (info.quant.has_wide_rows() && info.n % panel_rows != 0) {
    return fmt::format("{} has {} rows, so its last panel of {} would share wide rows with {}", first_name, info.n,
                       panel_rows, second_name);
  }
  if (differ(&PackedWeight::group_ids)) return different("group ids");
  if (differ(&PackedWeight::input_scale)) return different("input scales");
  const bool has_tensor_scale = info.quant.scales == ScaleShape::tensor;
  return has_tensor_scale && (differ(&PackedWeight::scales) || differ(&PackedWeight::zero_points))
             ? different("tensor scales")
             : "";
}

std::optional<PackedWeight> stack_weights(std::span<const PackedWeight> weights) {
  if (weights.empty()) return std::nullopt;
  WeightInfo info = weights.front().info;
  for (size_t i = 1; i < weights.size(); ++i) {
    if (!stacking_obstacle({weights[i - 1]}, {weights[i]}, /*gated=*/false).empty()) return std::nullopt;
    info.n += weights[i].info.n;
    info.pattern = stacked_pattern(info.pattern, weights[i].info.pattern);
  }
  const WeightBuilder whole({info});
  for (int64_t first = 0; const PackedWeight& weight : weights) {
    whole.write_rows(first, weight);
    first += weight.info.n;
  }
  return whole.weight();
}

SharedBytes stack_biases(std::span<const PackedLayer> layers) {
  if (std::ranges::all_of(layers, [](const PackedLayer& layer) { return layer.bias.bytes.empty(); })) return {};
  std::vector<std::byte> biases;
  for (const auto& [weight, bias] : layers) {
    const size_t start = biases.size();
    biases.resize(start + weight.info.n * size_of(weight.info.dtype));
    std::ranges::copy(bias.bytes, biases.data() + start);
  }
  return SharedBytes::own(std::move(biases));
}

PackedLayer stack_layers(PackedLayer first, PackedLayer second, std::string_view gate, std::string_view up) {
  if (first.weight.info.quant.scales == ScaleShape::tensor && second.weight.info.quant.scales == ScaleShape::tensor) {
    first.weight = with_row_scales(first.weight);
    second.weight = with_row_scales(second.weight);
  }
  if (const std::string reason = stacking_obstacle(first, second, /*gated=*/true, gate, up); !reason.empty())
    fail("{}", reason);
  return {stack_weights(std::array{first.weight, second.weight}).value(), stack_biases(std::array{first, second})};
}

PackedWeight unstack_weight(const PackedWeight& whole, int64_t first, int64_t n) {
  if (first < 0 || n < 1 || n > whole.info.n - first || first % row_step(whole.info) != 0) {
    fail("a stack of {} rows holds no weight of {} rows from row {}", whole.info.n, n, first);
  }
  PackedWeight weight = rows_of(whole, {first, first + n});
  for (const WeightPart& part : parts_of(weight.info))
    weight.*part.bytes = SharedBytes::copy_of((weight.*part.bytes).bytes);
  return with_enough_room(std::move(weight));
}

}  // namespace nmgen
