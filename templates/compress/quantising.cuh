// Jobs that make the scales and values of a pruned matrix, as compress/quantise.cpp does, and measure what was lost.
#pragma once

#include "compress/pruning.cuh"
#include "compress/rounding.cuh"

namespace kernels {

/// Of some weights. The squares are those of finite ones.
struct LossTerms {
  double squares = 0;
  double removed_squares = 0;
  double kept_squares = 0;
  double rounding_squares = 0;
  i64 non_zeros = 0;
  i64 removed = 0;
};

/// For each run of a row's columns: the range of what is kept, and what pruning took.
struct MeasureRuns {
  i64 count;
  PrunedMatrix matrix;
  int run_columns;
  bool must_be_finite;
  codecs::ValueRange* ranges;
  LossTerms* losses;
  int* fault;

  void operator()(i64 index) const {
    const int runs = ceil_div(matrix.k, run_columns);
    const int row = static_cast<int>(index / runs);
    const int first = static_cast<int>(index % runs) * run_columns;
    codecs::ValueRange range;
    LossTerms loss;
    for (int column = first; column < smaller(first + run_columns, matrix.k); ++column) {
      const u32 bits = matrix.dense.bits(row, column);
      if (bits == 0) continue;
      const float value = matrix.dense.format.to_float(bits);
      const double square = codecs::is_finite(value) ? double{value} * value : 0;
      loss.squares += square;
      ++loss.non_zeros;
      if (matrix.bits(row, column) == 0) {
        loss.removed_squares += square;
        ++loss.removed;
      } else if (codecs::is_finite(value)) {
        loss.kept_squares += square;
        range.include({value, value});
      } else if (must_be_finite) {
        *fault = 1;
      }
    }
    ranges[index] = range;
    losses[index] = loss;
  }
};

/// For each tile of a matrix of ranges.
struct MergeRanges {
  i64 count;
  const codecs::ValueRange* from;
  int rows;
  int columns;
  int tile_rows;
  int tile_columns;  ///< It divides `columns`.
  codecs::ValueRange* to;

  void operator()(i64 index) const {
    const int across = columns / tile_columns;
    const i64 first_row = index / across * tile_rows;
    codecs::ValueRange range;
    for (i64 row = first_row; row < smaller<i64>(first_row + tile_rows, rows); ++row) {
      for (int i = 0; i < tile_columns; ++i) range.include(from[row * columns + index % across * tile_columns + i]);
    }
    to[index] = range;
  }
};

/// For each scale.
struct ChooseScales {
  i64 count;
  const codecs::ValueRange* ranges;
  const codecs::ValueRange* row_ranges;  ///< Only two levels need them.
  PortableWeight weight;
  int* fault;

  void operator()(i64 index) const {
    const QuantFormats& quant = weight.quant;
    const i64 row = index / weight.scale_columns;
    const codecs::Scaling scaling = codecs::choose_scaling(quant, ranges[index], row_ranges[row]);
    if (!codecs::is_finite(scaling.scale)) *fault = 1;
    const auto write = [](const Format& format, u8* array, i64 at, float value) {
      format.write(array + at * format.bits / 8, value);
    };
    if (!quant.has_two_levels()) {
      write(quant.scale_format, weight.scales, index, scaling.scale);
    } else {
      if (index % weight.scale_columns == 0) write(quant.scale_format, weight.scales, row, scaling.scale);
      write(quant.group_scale_format, weight.group_scales, index, scaling.group_scale);
    }
    if (quant.zero_points) weight.zero_points[index] = codecs::Integer<8>::from_float(scaling.zero_point);
  }
};

/// For each run of a row's values, once the weight has its metadata and scales.
struct WriteValues {
  static constexpr int run_values = 64;

  i64 count;
  PrunedMatrix matrix;
  PortableWeight weight;
  LossTerms* losses;
  const int* fault;

  void operator()(i64 index) const {
    if (*fault != 0) return;  // Some weight or scale may have no code.
    const int runs = ceil_div(weight.values_per_row, run_values);
    const int row = static_cast<int>(index / runs);
    const int first = static_cast<int>(index % runs) * run_values;
    u8* to = weight.values + row * weight.value_row_bytes + i64{first} * weight.value_bits / 8;
    LossTerms loss;
    u64 pending = 0;
    int pending_bits = 0;
    for (int value = first; value < smaller(first + run_values, weight.values_per_row); ++value) {
      const int column = weight.column_of(row, value);
      if (column < weight.k) pending |= u64{stored_bits(row, column, loss)} << pending_bits;
      for (pending_bits += weight.value_bits; pending_bits >= 8; pending_bits -= 8, pending >>= 8)
        *to++ = pending & 0xff;
    }
    if (pending_bits > 0) *to = pending & 0xff;
    losses[index] = loss;
  }

 private:
  u32 stored_bits(int row, int column, LossTerms& loss) const {
    const QuantFormats& quant = weight.quant;
    const u32 bits = matrix.bits(row, column);
    if (quant.is_none()) return bits;
    const double value = weight.dtype.to_float(bits);
    const codecs::Scaling scaling = weight.scaling(row, column / weight.columns_per_scale);
    const codecs::Rounding<QuantFormats> rounding(quant, scaling, weight.dtype.largest);
    const u32 code = quant.weights.from_float(rounding.code(value));
    const double error = scaling.dequantise(quant, quant.weights.to_float(code)) - value;
    loss.rounding_squares += error * error;
    return code;
  }
};

/// Each index adds every `count`-th term. The order is fixed, so the same weight gives the same sums.
struct AddLosses {
  static constexpr int run = 64;

  i64 count;
  const LossTerms* from;
  i64 terms;
  LossTerms* to;

  void operator()(i64 index) const {
    LossTerms sum;
    for (i64 i = index; i < terms; i += count) {
      const LossTerms& term = from[i];
      sum = {sum.squares + term.squares,           sum.removed_squares + term.removed_squares,
             sum.kept_squares + term.kept_squares, sum.rounding_squares + term.rounding_squares,
             sum.non_zeros + term.non_zeros,       sum.removed + term.removed};
    }
    to[index] = sum;
  }
};

}  // namespace kernels
