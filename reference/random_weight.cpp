#include "reference/random_weight.hpp"

#include "formats/numbers/codecs.hpp"
#include "formats/weight/codes.hpp"
#include "formats/weight/unstructured.hpp"
#include "formats/weight/wide_rows.hpp"
#include "support/parallel.hpp"
#include "support/random.hpp"

namespace nmgen {
namespace {

/// Of random codes of a floating format. For fp8 it is 100.
float deviation_of(const NumberFormat& codes) { return codes.largest * 100 / 448; }

/// From half to twice, so that a kernel which takes a neighbour's scale is far off. Its mean square is 1.
float random_factor(Random& random) { return (0.5F + static_cast<float>(random.below(1 << 16)) * 0x1.8p-16F) / 1.32F; }

/// Of the operands, when all allowed codes are equally likely.
float mean_square(const Quant& quant, const Scaling& scaling) {
  if (!quant.weights->is_integer) return std::pow(deviation_of(*quant.weights) * scaling.group_scale, 2.0F);
  const auto [lowest, highest] = scaling.allowed_codes(quant);
  const float count = highest - lowest + 1;
  const float mean = (lowest + highest) / 2 - scaling.zero_point;
  return ((count * count - 1) / 12 + mean * mean) * scaling.group_scale * scaling.group_scale;
}

void draw_scalings(Random& random, const WeightInfo& info, std::span<Scaling> scalings) {
  const Quant& quant = info.quant;
  const float wanted = 1 / std::sqrt(static_cast<float>(info.values_per_row()));
  float squares = 0;
  for (Scaling& scaling : scalings) {
    if (quant.zero_points) {
      auto [lowest, highest] = quant.allowed_zero_points();
      if (info.needs_codes_for_zero()) highest = std::min(highest, quant.weights->largest);
      scaling.zero_point = lowest + static_cast<float>(random.below(static_cast<int>(highest - lowest) + 1));
    }
    if (const NumberFormat* format = quant.group_scale_format; format == numbers::e8m0) {
      scaling.group_scale = std::ldexp(kernels::codecs::lowest_mx_group_scale, random.below(12));
    } else if (format != nullptr) {
      // From 1 on. In fp8 they reach 72, which saturates the largest codes.
      scaling.group_scale = format->to_float(format->from_float(1) + random.below(format->is_integer ? 18 : 50));
    }
    squares += mean_square(quant, scaling);
    scaling.scale = wanted * random_factor(random) / std::sqrt(mean_square(quant, scaling));
  }
  if (!quant.has_two_levels()) return;
  const float row_scale = wanted * random_factor(random) / std::sqrt(squares / static_cast<float>(scalings.size()));
  for (Scaling& scaling : scalings) scaling.scale = row_scale;
}

/// Roughly normal codes of a floating format, with the extremes and a tiny one among them.
std::array<int8_t, 256> normal_codes(const NumberFormat& format) {
  const auto code_of = [&](float value) { return static_cast<int8_t>(format.from_float(value)); };
  std::array<int8_t, 256> codes{code_of(format.largest), code_of(format.lowest), 3};
  Random random(0);
  for (int8_t& code : std::span(codes).subspan(3)) code = code_of(random.normal() * 0.92F * deviation_of(format));
  return codes;
}

void fill_with_bits(Random& random, std::span<int8_t> codes) {
  for (size_t first = 0; first < codes.size(); first += 8) {
    const uint64_t bits = random.bits();
    std::memcpy(&codes[first], &bits, std::min<size_t>(8, codes.size() - first));
  }
}

/// Maps random bytes to the codes that each one's group allows.
void fit_to_groups(const PackedWeight& weight, int64_t row, std::span<const int64_t> columns, std::span<int8_t> codes) {
  std::vector<Scaling> scalings;
  read_scalings(weight, row, scalings);
  for_each_group(columns, weight.info.quant.group, [&](int64_t group, int64_t first, int64_t end) {
    const ValueRange allowed = scalings[group].allowed_codes(weight.info.quant);
    const auto lowest = static_cast<int>(allowed.lowest), count = static_cast<int>(allowed.highest) - lowest + 1;
    for (int8_t& code : codes.subspan(first, end - first))
      code = static_cast<int8_t>(lowest + (static_cast<uint8_t>(code) * count >> 8));
  });
}

/// Gives a quantised weight its group ids, its scales and its codes.
void draw_quantised(const WeightBuilder& builder, uint64_t seed) {
  const PackedWeight& weight = builder.weight();
  const WeightInfo& info = weight.info;
  Random seeds(~seed);
  std::byte* group_ids = builder.bytes(&PackedWeight::group_ids);
  for (int32_t column = 0; info.quant.group_ids && column < info.k; ++column) {
    const int other = seeds.below(column + 1);
    store(group_ids, column, load<int32_t>(group_ids, other));
    store(group_ids, other, column / info.quant.group);
  }

  parallel_runs(info.scale_rows(), 1024, [&, scales_seed = seeds.bits()](int64_t first, int64_t end) {
    std::vector<Scaling> scalings(info.scale_columns());
    for (int64_t row = first; row < end; ++row) {
      Random random(scales_seed, row);
      draw_scalings(random, info, scalings);
      write_scalings(builder, row, scalings);
    }
  });

  const std::array<int8_t, 256> normal = normal_codes(*info.quant.weights);
  parallel_runs(info.n, rows_per_task(info), [&, codes_seed = seeds.bits()](int64_t first_row, int64_t end_row) {
    ColumnReader reader(weight);
    std::vector<int8_t> codes;
    for (int64_t row = first_row; row < end_row; ++row) {
      const std::span<const int64_t> columns = inside_row(reader.columns(row), info.k);
      Random random(codes_seed, row);
      codes.resize(columns.size());
      fill_with_bits(random, codes);
      if (!info.quant.weights->is_integer) {
        for (int8_t& code : codes) code = normal[static_cast<uint8_t>(code)];
      } else if (info.quant.has_two_levels()) {
        fit_to_groups(weight, row, columns, codes);
      }
      store_codes(info.quant.weights, codes, builder.values(row));
    }
  });
}

/// Floyd's way to choose `keep` of `blocks`, each choice as likely as any other.
KeptBlocks random_blocks(Random& random, int keep, int blocks) {
  KeptBlocks mask = 0;
  for (int last = blocks - keep; last < blocks; ++last) {
    const int drawn = random.below(last + 1);
    const int taken = static_cast<int>(mask >> drawn & 1);
    mask |= KeptBlocks{1} << (drawn + taken * (last - drawn));  // A branch here would be unpredictable.
  }
  return mask;
}

/// Returns how many of a row's values lie inside it. A short last group chooses as packing would: real blocks first.
int64_t choose_groups(Random& random, const WeightInfo& info, std::span<KeptBlocks> groups) {
  const Pattern pattern = info.pattern;
  for (KeptBlocks& group : groups) group = random_blocks(random, pattern.keep, pattern.group);

  const int64_t last_columns = info.k - (std::ssize(groups) - 1) * width_of(pattern);
  const auto last_blocks = static_cast<int>(ceil_div(last_columns, pattern.grain_columns));
  groups.back() = random_blocks(random, pattern.keep, std::max(pattern.keep, last_blocks));
  std::vector<int64_t> columns;
  list_columns(pattern, groups.last(1), columns);
  return info.values_per_row() - (columns.end() - std::ranges::lower_bound(columns, last_columns));
}

void fill_values(Random& random, const WeightInfo& info, int64_t count, std::byte* values) {
  const float scale = 1 / std::sqrt(static_cast<float>(info.values_per_row()));
  with_element(info.dtype, [=, row_random = Random(random.bits())]<class Element>(Element) mutable {
    for (int64_t i = 0; i < count; ++i) {
      auto bits = Element::from_float(row_random.normal() * scale);
      if (is_zero(bits)) bits |= 1;  // fp16 underflows.
      store(values, i, bits);
    }
  });
}

/// Leaves each row as many weights as pruning would, each choice as likely as any other.
void remove_at_random(const WeightBuilder& builder, uint64_t seed) {
  const WeightInfo& info = builder.weight().info;
  parallel_runs(info.n, rows_per_task(info), [&](int64_t first_row, int64_t end_row) {
    std::vector<uint32_t> values(info.k);
    std::vector<uint32_t> zeros(info.k);
    for (int64_t row = first_row; row < end_row; ++row) {
      load_value_bits(builder.values(row), info.value_bits(), values);
      find_zero_codes(builder.weight(), row, zeros);
      Random random(seed, row);
      for (int64_t column = 0, left = kept_per_row(info.pattern, info.k); column < info.k; ++column) {
        const uint32_t stays = random.below(static_cast<int>(info.k - column)) < left ? 1 : 0;
        zeros[column] ^= (zeros[column] ^ values[column]) & -stays;
        left -= stays;
      }
      store_value_bits(zeros, info.value_bits(), builder.values(row));
    }
  });
}

/// Takes all the slots of even panels, and all but one of the others'. A weight that is zero stays so.
void widen_at_random(const WeightBuilder& builder, uint64_t seed) {
  const PackedWeight& weight = builder.weight();
  const WeightInfo& info = weight.info;
  parallel_runs(info.n, panel_rows, [&](int64_t first, int64_t end) {
    Random random(seed, first);
    const auto rows = static_cast<int>(end - first);
    const int count = std::min(slots_per_panel(info.quant), rows) - static_cast<int>(first / panel_rows % 2);
    RowDecoder decoder(weight);
    for (KeptBlocks marks = random_blocks(random, count, rows); marks != 0; marks &= marks - 1) {
      const int64_t row = first + std::countr_zero(marks);
      const std::span<const double> values = decoder.decode(row).values;
      std::vector<float> codes(values.size());
      read_codes(weight, row, codes);
      for (size_t i = 0; i < codes.size(); ++i)
        codes[i] += values[i] == 0 ? 0 : static_cast<float>(random.below(low_steps)) / low_steps - 0.5F;
      write_codes(builder, row, codes);
    }
  });
}

}  // namespace

PackedWeight random_weight(const WeightInfo& info, uint64_t seed) {
  if (info.k == 0) return {info};
  const WeightBuilder builder({info});
  parallel_runs(info.bands(), bands_per_task(info), [&](int64_t first_band, int64_t end_band) {
    std::vector<KeptBlocks> groups(info.groups_per_row());
    for (int64_t band = first_band; band < end_band; ++band) {
      Random random(seed, band);
      const int64_t count = choose_groups(random, info, groups);
      write_metadata(info.pattern, groups, builder.metadata(band));
      if (!info.quant.is_none()) continue;
      const int64_t first_row = band * info.pattern.grain_rows;
      for (int64_t row = first_row; row < std::min(info.n, first_row + info.pattern.grain_rows); ++row) {
        fill_values(random, info, count, builder.values(row));
      }
    }
  });
  if (!info.quant.is_none()) draw_quantised(builder, seed);
  if (info.pattern.is_unstructured) remove_at_random(builder, Random(seed).bits());
  if (info.quant.has_wide_rows()) widen_at_random(builder, seed);
  PackedWeight weight = builder.weight();
  // A few values of a normal x saturate.
  if (info.quant.static_activations) set_input_scale(weight, 3.1F / info.quant.activations->largest);
  if (!info.permuted) return weight;
  Permutation permutation = identity_permutation(info.k);
  Random random(seed, info.bands());
  random.shuffle(permutation);
  return with_permutation(std::move(weight), permutation);
}

}  // namespace nmgen
