#include "models/import/coded_matrix.hpp"

#include <atomic>

#include "compress/quantise.hpp"
#include "formats/numbers/codecs.hpp"
#include "formats/weight/codes.hpp"
#include "formats/weight/conversion.hpp"
#include "models/import/quant_config.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

int64_t stored_groups(const StoredCodes& stored) {
  return stored.quant.group > 0 ? ceil_div(stored.shape.k, stored.quant.group) : 1;
}

/// Symmetric weights are often stored with zero points all the same, and run faster without.
bool needs_zero_points(const StoredCodes& stored) {
  if (!stored.zero_point) return false;
  const int64_t groups = stored_groups(stored);
  std::atomic<bool> found = false;
  parallel_runs(stored.shape.n, ceil_div(1 << 15, groups), [&](int64_t first, int64_t end) {
    for (int64_t group = 0; group < groups && !found; ++group) {
      for (int64_t row = first; row < end; ++row) {
        if (stored.zero_point(row, group) != 0) found = true;
      }
    }
  });
  return found;
}

/// For each set of non-zero places among four, the metadata that 2:4 stores. Zero where there are more.
constexpr auto two_of_four_metadata = [] {
  std::array<uint8_t, 16> metadata{};
  for (unsigned occupied = 0; occupied < metadata.size(); ++occupied) {
    unsigned kept = occupied;
    while (std::popcount(kept) < 2) kept |= kept + 1;
    if (std::popcount(kept) == 2) metadata[occupied] = std::countr_zero(kept) | (std::bit_width(kept) - 1) << 2;
  }
  return metadata;
}();

/// What the general way does for a row of 2:4, in a fraction of its time. False if the row is not for it.
bool pack_two_of_four(const DenseRows& occupancy, std::span<const int8_t> row, std::vector<int8_t>& kept,
                      std::byte* metadata) {
  const int64_t k = occupancy.info.k;
  if (occupancy.info.pattern != two_of_four || k % 8 != 0) return false;
  const std::vector<uint64_t> bits = occupancy.non_zero_columns();
  kept.resize(k / 2);
  const auto* occupied = reinterpret_cast<const uint8_t*>(bits.data());
  const int8_t* codes = row.data();
  int8_t* out = kept.data();
  for (int64_t i = 0; i < k / 8; ++i, codes += 8, out += 4) {
    const unsigned first = two_of_four_metadata[occupied[i] & 15];
    const unsigned second = two_of_four_metadata[occupied[i] >> 4];
    if (first == 0 || second == 0) return false;
    metadata[i] = static_cast<std::byte>(first | second << 4);
    out[0] = codes[first & 3];
    out[1] = codes[first >> 2];
    out[2] = codes[4 + (second & 3)];
    out[3] = codes[4 + (second >> 2)];
  }
  return true;
}

/// A mask leaves them, and an unstructured weight would have to keep each.
void clear_negative_zeros(const NumberFormat& format, std::span<int8_t> codes) {
  const uint32_t zero = format.from_float(0), negative_zero = format.from_float(-0.0F);
  if (zero == negative_zero) return;
  for (int8_t& code : codes) {
    if ((code & low_bits(format.bits)) == negative_zero) code = static_cast<int8_t>(zero);
  }
}

/// Each column's group, once groups are divided into ones of `size`. Empty if the columns are in order.
std::vector<std::byte> divided_group_ids(const StoredCodes& stored, int64_t size) {
  const int64_t k = stored.shape.k;
  const int64_t stored_size = stored.quant.group > 0 ? stored.quant.group : k;
  std::vector<int64_t> filled(stored_groups(stored));
  std::vector<std::byte> ids(stored.group_ids.size() * sizeof(int32_t));
  bool in_order = true;
  for (int64_t column = 0; const int64_t group : stored.group_ids) {
    if (group < 0 || group >= std::ssize(filled)) {
      fail("g_idx puts column {} in group {}, but there are scales for {}", column, group, filled.size());
    }
    const int64_t place = group * stored_size + filled[group]++;
    if (filled[group] > stored_size || place >= k) fail("g_idx puts too many columns in group {}", group);
    in_order &= place == column;
    store(ids.data(), column++, static_cast<int32_t>(size > 0 ? place / size : 0));
  }
  if (in_order) ids.clear();
  return ids;
}

}  // namespace

CodedMatrix::CodedMatrix(StoredCodes stored, DType dtype)
    : stored_(std::move(stored)), info_{stored_.shape.n, stored_.shape.k, dtype} {
  Quant quant = stored_.quant;
  for (uint32_t byte = 0; byte < numbers_.size(); ++byte)
    numbers_[byte] = quant.weights->to_float(byte & low_bits(quant.weights->bits));
  quant.zero_points = needs_zero_points(stored_);
  info_.quant = runnable_quant(quant, dtype);
  group_ids_ = SharedBytes::own(divided_group_ids(stored_, info_.quant.group));
  info_.quant.group_ids = !group_ids_.bytes.empty();
  stored_.group_ids = std::vector<int64_t>();
  if (info_.quant.group_ids && info_.quant.scales != ScaleShape::group) fail("it has g_idx, but no group scales");
  if (info_.quant.static_activations && !is_valid_input_scale(stored_.input_scale.value_or(0))) {
    fail("its activations are static, but its input_scale is missing, or not a positive number");
  }
}

Quant CodedMatrix::quant_like(const std::string& asked) const {
  const Quant wanted = Quant::parse(asked, info_.dtype);
  const Quant preset = Quant::parse(asked.substr(0, asked.find(',')), info_.dtype);
  Quant quant = info_.quant;
  // The size of a group tells MXFP4 from NVFP4.
  if (wanted.weights == numbers::fp4 && quant.weights == numbers::fp4 && wanted.group == quant.group) return wanted;
  // What `asked` leaves at its preset's default follows the weight.
  const auto agrees = [&](auto Quant::*choice) {
    return wanted.*choice == quant.*choice || wanted.*choice == preset.*choice;
  };
  if (wanted.weights != quant.weights || wanted.has_two_levels() || quant.has_two_levels() || !agrees(&Quant::scales) ||
      !agrees(&Quant::group) || !agrees(&Quant::zero_points) || !agrees(&Quant::group_ids) ||
      !agrees(&Quant::scale_format) || wanted.has_wide_rows()) {
    fail("it is {} already, and {} would round it again; leave out --quant, or decode it first with `nmgen unpack`",
         quant.text(info_.dtype), asked);
  }
  quant.activations = wanted.activations;
  quant.static_activations = wanted.static_activations;
  quant.outliers = wanted.outliers;
  return Quant::parse(quant.text(info_.dtype), info_.dtype);  // Refuses activations that these scales do not suit.
}

CodedMatrix::Rows CodedMatrix::read_codes(int64_t first, int64_t end) const {
  Rows rows{first, end, std::vector<int8_t>((end - first) * info_.k)};
  stored_.codes(first, end, reinterpret_cast<std::byte*>(rows.codes.data()));
  return rows;
}

void CodedMatrix::read_scale_bytes(int64_t row, std::vector<Scaling>& scalings) const {
  const bool is_nvfp4 = stored_.quant.has_two_levels();
  std::vector<std::byte> bytes(stored_groups(stored_));
  stored_.scale_bytes(row, row + 1, bytes.data());
  const std::vector<float> scales = to_floats(bytes, is_nvfp4 ? numbers::fp8 : numbers::e8m0);
  const float outer = is_nvfp4 ? stored_.scale(row, 0) : 0;
  const int64_t parts_of_group = stored_.quant.group / info_.quant.group;
  scalings.resize(info_.scale_columns());
  for (int64_t column = 0; Scaling & scaling : scalings) {
    const int64_t group = column++ / parts_of_group;
    const float scale = scales[group];
    if (std::isnan(scale) || std::signbit(scale))
      fail("{}: row {}, group {} has the scale {}", stored_.name, row, group, scale);
    scaling = is_nvfp4 ? Scaling{.scale = outer, .group_scale = scale} : Scaling{scale};
  }
}

void CodedMatrix::read_scalings(int64_t row, std::vector<Scaling>& scalings) const {
  if (stored_.scale_bytes) return read_scale_bytes(row, scalings);
  const Quant& quant = info_.quant;
  const auto [lowest, highest] = quant.allowed_zero_points();
  const int64_t parts_of_group = quant.group > 0 ? stored_.quant.group / quant.group : 1;
  scalings.resize(info_.scale_columns());
  for (int64_t column = 0; Scaling & scaling : scalings) {
    const int64_t group = column++ / parts_of_group;
    const int64_t zero_point = quant.zero_points ? stored_.zero_point(row, group) : 0;
    scaling = {stored_.scale(row, group), static_cast<float>(zero_point)};
    if (!std::isfinite(scaling.scale)) {
      fail("{}: row {}, group {} has the scale {}", stored_.name, row, group, scaling.scale);
    }
    if (scaling.zero_point < lowest || scaling.zero_point > highest) {
      fail("{}: row {}, group {} has the zero point {}, outside {} to {}", stored_.name, row, group, zero_point, lowest,
           highest);
    }
  }
}

/// Calls `work(index, code, scaling)`, where `index` counts from the first of `rows`.
template <class Work>
void CodedMatrix::for_each_code(const Rows& rows, Work work) const {
  const int64_t k = info_.k;
  const int64_t group = info_.quant.group > 0 ? info_.quant.group : k;
  const std::byte* ids = info_.quant.group_ids ? group_ids_.bytes.data() : nullptr;
  const int8_t* codes = rows.codes.data();
  std::vector<Scaling> scalings;
  for (int64_t row = rows.first, start = 0; row < rows.end; ++row, start += k) {
    read_scalings(row, scalings);
    if (ids != nullptr) {
      for (int64_t i = 0; i < k; ++i) work(start + i, codes[start + i], scalings[load<int32_t>(ids, i)]);
      continue;
    }
    for (int64_t i = start; const Scaling scaling : scalings) {
      for (const int64_t end = std::min(i + group, start + k); i < end; ++i) work(i, codes[i], scaling);
    }
  }
}

void CodedMatrix::decode(const Rows& rows, DType dtype, std::byte* out) const {
  with_element(dtype, [&]<class Element>(Element) {
    for_each_code(rows, [&](int64_t index, int code, const Scaling& scaling) {
      const float value =
          (numbers_[static_cast<uint8_t>(code)] - scaling.zero_point) * scaling.group_scale * scaling.scale;
      const auto bits = Element::from_float(value);
      if (std::isinf(Element::to_float(bits))) {
        fail("{}: row {}, column {} is {}, which is too large for {}; choose a dtype with a wider range", stored_.name,
             rows.first + index / info_.k, index % info_.k, value, name_of(dtype));
      }
      store(out, index, without_negative_zero(bits));
    });
  });
}

void CodedMatrix::decode(int64_t first, int64_t end, DType dtype, std::byte* out) const {
  decode(read_codes(first, end), dtype, out);
}

void CodedMatrix::mark_non_zeros(const Rows& rows, std::byte* out) const {
  const uint32_t sign_of_zero = info_.quant.weights->from_float(-0.0F);
  const auto mark = [magnitude = 0xff & ~sign_of_zero, out](int64_t index, int code, const Scaling& scaling) {
    store(out, index, static_cast<uint16_t>((code - static_cast<int>(scaling.zero_point)) & magnitude));
  };
  if (info_.quant.zero_points) {
    for_each_code(rows, mark);
  } else {
    const std::span codes = rows.codes;
    for (int64_t i = 0; i < std::ssize(codes); ++i) mark(i, codes[i], {});
  }
}

DenseRows CodedMatrix::non_zeros() const {
  return {.info = {info_.n, info_.k, DType::bf16}, .decode = [this](int64_t first, int64_t end, std::byte* out) {
            mark_non_zeros(read_codes(first, end), out);
          }};
}

PruneLoss CodedMatrix::prune(Rows& rows, const Pattern& pattern) const {
  const WeightInfo info{rows.end - rows.first, info_.k, DType::fp32, pattern};
  std::vector<std::byte> values(info.dense_bytes());
  decode(rows, DType::fp32, values.data());
  const PackedWeight kept = pruned({{values}, info, stored_.name, rows.first});
  const PruneLoss loss = PruneLoss::between(values, kept.values.bytes, DType::fp32);
  values = unpack_weight(kept);
  for_each_code(rows, [&](int64_t index, int /*code*/, const Scaling& scaling) {
    if (load<float>(values.data(), index) != 0) return;
    if (scaling.zero_point > scaling.allowed_codes(info_.quant).highest) {
      fail("{}: row {}, column {} cannot be pruned, since no code of its group stands for zero", stored_.name,
           rows.first + index / info_.k, index % info_.k);
    }
    rows.codes[index] = static_cast<int8_t>(scaling.zero_point);
  });
  return loss;
}

void CodedMatrix::write_codes(const Rows& rows, const WeightBuilder& builder) const {
  const WeightInfo& info = builder.weight().info;
  const auto codes_of = [&](int64_t row) { return std::span(rows.codes).subspan(row * info.k, info.k); };
  if (!info.pattern.has_groups()) {
    for (int64_t row = 0; row < info.n; ++row) store_codes(info.quant.weights, codes_of(row), builder.values(row));
    return;
  }
  std::vector<std::byte> flags(rows.codes.size() * size_of(DType::bf16));
  mark_non_zeros(rows, flags.data());
  const DenseRows occupancy{{flags}, {info.n, info.k, DType::bf16, info.pattern}, stored_.name, rows.first};
  std::vector<KeptBlocks> groups(info.groups_per_row());
  std::vector<int64_t> columns;
  std::vector<int8_t> kept;
  for (int64_t row = 0; row < info.n; ++row) {
    const int64_t band = row / info.pattern.grain_rows;
    if (!pack_two_of_four(occupancy.band(band), codes_of(row), kept, builder.metadata(band))) {
      if (row % info.pattern.grain_rows == 0) {
        occupied_blocks(occupancy.band(band), groups);
        write_metadata(info.pattern, groups, builder.metadata(band));
        list_columns(info.pattern, groups, columns);
      }
      const std::span<const int64_t> inside = inside_row(columns, info.k);
      kept.resize(inside.size());
      std::ranges::transform(inside, kept.begin(), [codes = codes_of(row)](int64_t column) { return codes[column]; });
    }
    store_codes(info.quant.weights, kept, builder.values(row));
  }
}

void CodedMatrix::write_scales(const Rows& rows, const WeightBuilder& builder) const {
  const WeightInfo& info = builder.weight().info;
  std::vector<Scaling> scalings;
  float largest = 0;
  for (int64_t row = 0; row < info.n; ++row) {
    if (row > 0 && info.scale_row(row) == info.scale_row(row - 1)) continue;
    read_scalings(rows.first + row, scalings);
    write_scalings(builder, info.scale_row(row), scalings);
    for (const Scaling& scaling : scalings) largest = std::max(largest, std::abs(scaling.scale * scaling.group_scale));
  }
  // No code is further than this from its zero point.
  if (largest * (info.quant.weights->largest - info.quant.weights->lowest + 1) > format_of(info.dtype)->largest) {
    std::vector<std::byte> values(info.dense_bytes());
    decode(rows, info.dtype, values.data());  // Throws at a weight that the dtype cannot hold.
  }
}

Compressed CodedMatrix::compress(const CompressOptions& options, const WriteSlab& write) const {
  PackedWeight whole{.info = {info_.n, info_.k, info_.dtype, options.pattern.value(), options.quant},
                     .group_ids = group_ids_};
  if (!info_.quant.group_ids) whole = with_quant(whole, options.quant, {});  // Other experts may need them.
  if (options.quant.static_activations)
    set_input_scale(whole, options.input_scale ? *options.input_scale : stored_.input_scale.value());
  const bool splits_mx_scales = options.quant.weights == numbers::fp4 && options.quant.quantises_x();
  const auto make = [&](int64_t first, int64_t end) {
    Rows rows = read_codes(first, end);
    const PruneLoss loss = options.prune ? prune(rows, *options.prune) : PruneLoss{};
    if (whole.info.pattern.is_unstructured) clear_negative_zeros(*info_.quant.weights, rows.codes);
    PackedWeight slab = whole;
    slab.info.n = end - first;
    if (splits_mx_scales) slab.info.quant = Quant::parse("w4a16-mxfp4", info_.dtype);
    const WeightBuilder builder(slab);
    write_codes(rows, builder);
    write_scales(rows, builder);
    return Compressed{splits_mx_scales ? mxfp4_for_fp8(builder.weight(), options.quant) : builder.weight(), loss};
  };
  return compress_in_slabs(whole.info, stored_.name, options, make, write);
}

}  // namespace nmgen
