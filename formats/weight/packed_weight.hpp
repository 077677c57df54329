// A weight in its portable form: what it is, and the tensors that it is made of.
#pragma once

#include "formats/numbers/quant.hpp"
#include "formats/safetensors/tensor.hpp"

namespace nmgen {

/// The largest M, which lets one 64-bit mask describe a group.
constexpr int max_group = 64;

/// The largest V, and the largest B.
constexpr int max_block_side = 128;

constexpr int most_zeros_percent = 99;

/// The pattern of the sparse tensor cores.
constexpr Pattern two_of_four{.keep = 2, .group = 4};

/// The columns of one group.
constexpr int width_of(const Pattern& pattern) { return pattern.group * pattern.grain_columns; }

constexpr int index_bits(const Pattern& pattern) { return static_cast<int>(std::bit_width(pattern.group - 1U)); }

/// A group's sparsity metadata is ascending indices, or one bit for each block where that is shorter.
constexpr bool uses_mask(const Pattern& pattern) { return pattern.group < pattern.keep * index_bits(pattern); }

/// For each group: none when dense.
constexpr int metadata_bits(const Pattern& pattern) {
  return uses_mask(pattern) ? pattern.group : pattern.keep * index_bits(pattern);
}

/// The size of a weight: n outputs by k inputs.
struct Shape {
  /// For sizes that no file bears out. It keeps their products far from overflow.
  static constexpr int64_t max_size = 1 << 24;

  int64_t n = 0;
  int64_t k = 0;

  /// Reads `NxK`.
  static Shape parse(std::string_view text);
};

/// Everything about a weight but its values.
struct WeightInfo {
  int64_t n = 0;
  int64_t k = 0;
  DType dtype = DType::fp32;
  Pattern pattern;
  Quant quant = {};
  bool permuted = false;  ///< The pattern holds for another order of the input channels than the caller's.

  const NumberFormat* value_format() const { return quant.is_none() ? format_of(dtype) : quant.weights; }
  int value_bits() const { return value_format()->bits; }

  /// The shape of the scales and the zero points, or with two levels, of the groups' scales and the zero points.
  int64_t scale_rows() const {
    return quant.scales == ScaleShape::tensor  ? 1
           : quant.scales == ScaleShape::block ? ceil_div(n, Quant::block_size)
                                               : n;
  }
  int64_t scale_columns() const { return quant.group > 0 ? ceil_div(k, quant.group) : 1; }
  int64_t scale_row(int64_t row) const {
    return quant.scales == ScaleShape::tensor ? 0 : quant.scales == ScaleShape::block ? row / Quant::block_size : row;
  }

  /// The sizes of the parts that a quant adds to a `PackedWeight`.
  int64_t scale_bytes() const {
    if (quant.is_none()) return 0;
    return scale_rows() * quant.scale_format->row_bytes(quant.has_two_levels() ? 1 : scale_columns());
  }
  int64_t group_scale_bytes() const {
    return quant.has_two_levels() ? n * quant.group_scale_format->row_bytes(scale_columns()) : 0;
  }
  int64_t zero_point_bytes() const { return quant.zero_points ? scale_rows() * scale_columns() : 0; }

  /// Whether a layout may hold the zero point in a pruned weight's place, so that it must be one of the codes.
  bool needs_codes_for_zero() const {
    return quant.zero_points && !pattern.is_dense() && (pattern != two_of_four || quant.group_ids);
  }

  int64_t groups_per_row() const { return ceil_div(k, int64_t{pattern.group} * pattern.grain_columns); }
  int64_t values_per_row() const { return groups_per_row() * pattern.keep * pattern.grain_columns; }
  int64_t value_row_bytes() const { return value_format()->row_bytes(values_per_row()); }
  /// A band is the rows of one sparsity block, which share a row of metadata.
  int64_t bands() const { return ceil_div(n, pattern.grain_rows); }
  int64_t metadata_row_bytes() const { return ceil_div(groups_per_row() * metadata_bits(pattern), 8); }
  int64_t packed_bytes() const;
  int64_t dense_row_bytes() const { return k * size_of(dtype); }
  int64_t dense_bytes() const { return n * dense_row_bytes(); }

  bool operator==(const WeightInfo&) const = default;
};

/// Kernels count rows and columns in 32 bits, with room to round them up.
constexpr int64_t max_dimension = int64_t{1} << 30;

/// Throws unless kernels can index the weight.
void require_valid_shape(const WeightInfo& info);

/// A weight in its portable form, as the packed file holds it. Every group, a short last one too, names exactly `keep`
/// distinct blocks; those that the weight does not need, and columns past k, hold +0. Only an unstructured weight is
/// stored in another form: formats/weight/unstructured.hpp.
struct PackedWeight {
  WeightInfo info;
  SharedBytes values = {};    ///< [n, values_per_row], in order of column.
  SharedBytes metadata = {};  ///< [bands, metadata_row_bytes]: each row one string of bits, lowest bit first.

  // When quantised, values are codes. One that the weight does not need holds its zero point, and one past k is 0.
  // Each of these is empty unless the quant has it.
  SharedBytes scales = {};        ///< [scale_rows, scale_columns] of `scale_format`. With two levels, [n].
  SharedBytes group_scales = {};  ///< With two levels, [n, scale_columns] of `group_scale_format`.
  SharedBytes zero_points = {};   ///< [scale_rows, scale_columns] of int8.
  SharedBytes group_ids = {};     ///< [k] of int32. Each group has as many columns as it would without them.
  SharedBytes input_scale = {};   ///< One fp32, for static activations.
  SharedBytes wide_rows = {};     ///< A word for each 64 rows, with a bit for each that is wide.
  SharedBytes low_codes = {};     ///< [slots, values_per_row]: formats/weight/wide_rows.hpp.

  SharedBytes permutation = {};  ///< If permuted, [k] of int32: the column of x that each of these columns meets.

  const std::byte* row_of_values(int64_t row) const { return values.bytes.data() + row * info.value_row_bytes(); }
};

struct PackedLayer {
  PackedWeight weight;
  SharedBytes bias;  ///< [n] in the weight's dtype, or empty.
};

/// One of the tensors that a packed weight is made of. Its name is what follows that of the dense tensor and a dot, as
/// in `values`.
struct WeightPart : TensorInfo {
  SharedBytes PackedWeight::*bytes = nullptr;
  int64_t rows_covered = 0;  ///< How many rows of the weight share a row of this. Zero where all of them do.

  /// Where the bytes for the weight's rows from `row` begin. `row` is a multiple of `rows_covered`.
  int64_t offset_of(int64_t row) const {
    return rows_covered == 0 ? 0 : row / rows_covered * (size_in_bytes() / shape.front());
  }

  /// What all rows share is written only with the first of them.
  bool is_written_from(int64_t row) const { return rows_covered > 0 || row == 0; }
};

/// The values, the metadata, any permutation, and whatever the quant adds.
std::vector<WeightPart> parts_of(const WeightInfo& info);

/// The same in a file or a state dict.
std::vector<WeightPart> stored_parts_of(const WeightInfo& info);

/// A weight that is being made. Threads may write different rows at once.
class WeightBuilder {
 public:
  /// Each part that `start` lacks is made of zeros, and only those may be written.
  explicit WeightBuilder(PackedWeight start);

  /// It shares the bytes, so it shows later writes too.
  const PackedWeight& weight() const { return weight_; }

  std::byte* bytes(SharedBytes PackedWeight::*part) const {
    return const_cast<std::byte*>((weight_.*part).bytes.data());
  }
  std::byte* values(int64_t row) const { return bytes(&PackedWeight::values) + row * weight_.info.value_row_bytes(); }
  std::byte* metadata(int64_t band) const {
    return bytes(&PackedWeight::metadata) + band * weight_.info.metadata_row_bytes();
  }

  /// Copies a weight that is some of this one's rows. `first` is a multiple of `row_step`.
  void write_rows(int64_t first, const PackedWeight& rows) const;

 private:
  PackedWeight weight_;
};

/// Whether rows share metadata or a block of scales, which interleaving them with another weight's would break up.
bool ties_rows(const WeightInfo& info);

/// Consecutive rows are a weight of their own if the first is a multiple of this.
int64_t row_step(const WeightInfo& info);

/// The same for columns, if the weight has neither a permutation nor group ids.
int64_t column_step(const WeightInfo& info);

/// A permuted weight is stored with its columns in another order than the caller's, and its pattern and its groups of
/// scales hold for that order. This has the caller's column for each stored one, or is empty.
using Permutation = std::vector<int32_t>;

Permutation identity_permutation(int64_t size);

Permutation permutation_of(const PackedWeight& weight);

inline int64_t callers_column(const PackedWeight& weight, int64_t stored) {
  return weight.info.permuted ? load<int32_t>(weight.permutation.bytes.data(), stored) : stored;
}

/// Says where the columns of `stored` came from, and moves none.
PackedWeight with_permutation(PackedWeight stored, const Permutation& permutation);

/// Throws for the quants that name columns of x themselves.
void require_permutable(const Quant& quant);

}  // namespace nmgen
