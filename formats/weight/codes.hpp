// The codes of a quantised weight, and the numbers that they stand for.
#pragma once

#include "formats/numbers/codecs.hpp"
#include "formats/weight/sparsity.hpp"

namespace nmgen {

/// Code `index` of a row, sign-extended. One of fp8 is its bits as an int8.
inline int load_code(Number weights, const std::byte* row, int64_t index) {
  if (weights != Number::int4) return load<int8_t>(row, index);
  return static_cast<int8_t>(load<uint8_t>(row, index >> 1) << (index & 1 ? 0 : 4)) >> 4;
}

/// Writes a row of codes. An odd number of nibbles is followed by a zero.
void store_codes(Number weights, std::span<const int8_t> codes, std::byte* row);

struct CodeRange {
  int lowest = 0;
  int highest = 0;
};

/// What turns the codes of one row and one group into weights.
struct Scaling {
  float scale = 0;
  int zero_point = 0;
  float group_scale = 1;  ///< The inner of two levels.

  /// What the scale multiplies. With quantised activations, this is what the tensor cores are given.
  float operand(const Quant& quant, int code) const {
    if (quant.weights == Number::fp8) return Fp8::to_float(static_cast<uint8_t>(code));
    const float product = static_cast<float>(code - zero_point) * group_scale;
    return quant.activations == Number::fp8 ? Fp8::to_float(Fp8::from_float(product)) : product;
  }

  /// Exact.
  double decode(const Quant& quant, int code) const { return double{operand(quant, code)} * scale; }

  /// The integer codes that a weight may hold. With two levels, they are those whose operands fit.
  CodeRange allowed_codes(const Quant& quant) const;
};

/// Which column of the scales a column of the weight, below k, uses.
inline int64_t scale_column(const PackedWeight& weight, int64_t column) {
  const Quant& quant = weight.info.quant;
  if (quant.group_ids) return load<int32_t>(weight.group_ids.bytes.data(), column);
  return quant.group > 0 ? column >> std::countr_zero(static_cast<unsigned>(quant.group)) : 0;
}

/// Sets `scalings` to those of a row of a quantised weight: one for each column of the scales.
void read_scalings(const PackedWeight& weight, int64_t row, std::vector<Scaling>& scalings);

/// The static scale of a weight's activations, or 0 if it has none.
float input_scale_of(const PackedWeight& weight);

void set_input_scale(PackedWeight& weight, float scale);

/// The stored weights of a row, without those past k.
struct DecodedRow {
  std::span<const int64_t> columns;
  std::span<const double> values;
};

/// Decodes a valid weight exactly, whether it is quantised or not. One for each thread.
class RowDecoder {
 public:
  explicit RowDecoder(const PackedWeight& weight) : weight_(weight), reader_(weight) {}

  /// Valid until the next call.
  DecodedRow decode(int64_t row);

 private:
  const PackedWeight& weight_;
  ColumnReader reader_;
  std::vector<Scaling> scalings_;
  std::vector<double> values_;
};

/// The scales and zero points of a weight that is being made. Threads may write different rows at once.
class ScaleTables {
 public:
  explicit ScaleTables(const WeightInfo& info);

  /// The inverse of `read_scalings`, for a row of the scales. It rounds each scale to its type.
  void write(int64_t scale_row, std::span<const Scaling> scalings);

  void move_to(PackedWeight& weight);

 private:
  WeightInfo info_;
  std::vector<std::byte> scales_;
  std::vector<std::byte> group_scales_;
  std::vector<std::byte> zero_points_;
};

}  // namespace nmgen
