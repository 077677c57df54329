// The scales of a packed weight, and the numbers that its values stand for.
#pragma once

#include "formats/weight/sparsity.hpp"

namespace nmgen {

/// Which column of the scales a column of the weight, below k, uses.
inline int64_t scale_column(const PackedWeight& weight, int64_t column) {
  const Quant& quant = weight.info.quant;
  if (quant.group_ids) return load<int32_t>(weight.group_ids.bytes.data(), column);
  return quant.group > 0 ? column >> std::countr_zero(static_cast<unsigned>(quant.group)) : 0;
}

/// Sets `values` to the first that a row stores: its codes, if it is quantised.
void read_values(const PackedWeight& weight, int64_t row, std::span<float> values);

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
  std::vector<float> codes_;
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
