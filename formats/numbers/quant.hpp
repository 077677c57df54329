// How a layer is quantised. docs/quantisation.md has the same in a user's words.
#pragma once

#include "nmgen/types.hpp"

namespace nmgen {

/// `none` is the layer's own dtype, and `fp8` is E4M3.
enum class Number { none, int4, int8, fp8 };

/// What shares a scale: all weights, a row, `group` columns of a row, or 128×128.
enum class ScaleShape { tensor, channel, group, block };

/// A stored weight is a code, which stands for (code - zero point) · scale.
///
/// Codes of 4 bits that meet 8-bit activations have two levels. A group's scale is itself an 8-bit number of the
/// activations' type, (code - zero point) · that scale is rounded to this type too, and each row has a scale on top.
struct Quant {
  static constexpr int block_size = 128;
  static constexpr int max_outliers = 64;

  Number weights = Number::none;
  Number activations = Number::none;
  ScaleShape scales = ScaleShape::channel;
  int group = 0;  ///< Columns that share a scale: 32, 64 or 128. Zero for a tensor or a channel.
  DType scale_dtype = DType::fp32;
  bool zero_points = false;
  bool group_ids = false;           ///< A table names each column's group, as GPTQ's g_idx does.
  bool static_activations = false;  ///< x has one stored scale, not one found for each token.
  int outliers = 0;                 ///< At most this many columns of x stay in the layer's dtype.

  /// Reads a preset and its options, as in `w4a16,group=64,zero-points`, for a layer of `dtype`.
  static Quant parse(std::string_view text, DType dtype);

  /// The shortest text that `parse` reads as this.
  std::string text(DType dtype) const;

  bool is_none() const { return weights == Number::none; }
  bool has_two_levels() const { return weights == Number::int4 && activations != Number::none; }
  bool operator==(const Quant&) const = default;
};

/// `int4`, `int8` or `fp8`.
constexpr std::string_view name_of(Number number) {
  return number == Number::int4 ? "int4" : number == Number::int8 ? "int8" : number == Number::fp8 ? "fp8" : "none";
}

}  // namespace nmgen
