// One step of k in shared memory.
//
// A step is `step_groups` whole groups or, if even one is too wide, the same `step_width` columns of each grain of one
// group. Either way every row keeps the same number of values in it.
//
//   x         | column 0 of every token | column 1 | column 2 | column 3 | 16 spare bytes | column 4 | ...
//   values    | value 0 of every row    | value 1  | ...
//   offsets   | where run 0 of every band starts in x | run 1 | ...
//
// A band is rows that keep the same columns, and a run is up to four adjacent values of a grain. A stage that
// `expands` has a value for every column instead, zeros too, and needs no offsets.
#pragma once

#include "base.cuh"

namespace kernels {

template <class Config>
struct CondensedStage {
  static constexpr int keep = Config::Weights::layout().keep;
  static constexpr int group = Config::Weights::layout().group;
  static constexpr int grain_columns = Config::Weights::layout().grain_columns;
  static constexpr int width = Config::step_width;
  static constexpr int slices = ceil_div(grain_columns, width);  ///< The steps that one group takes.
  static constexpr int spanned_columns = Config::step_groups * group * grain_columns;  ///< By a step's groups.
  static constexpr int steps = ceil_div(Config::k, spanned_columns) * slices;
  static constexpr int columns = Config::step_groups * group * width;
  static constexpr int kept_values = Config::step_groups * keep * width;
  static constexpr int row_values = Config::expands ? columns : kept_values;
  static constexpr int run_values = Config::run_values;
  static constexpr int runs = row_values / run_values;

  static constexpr u32 first_group(u32 step) { return step / slices * Config::step_groups; }
  static constexpr u32 first_in_grain(u32 step) { return step % slices * width; }

  /// Whether the last slice of a grain has run out of columns here.
  static constexpr bool is_past_grain(u32 step, u32 column) {
    return grain_columns % width != 0 && first_in_grain(step) + column % width >= grain_columns;
  }

  /// The column of the layer that a column of the step is. It may be past k.
  static constexpr int layer_column(u32 step, u32 column) {
    const u32 first = first_group(step) * group * grain_columns + first_in_grain(step);
    return first + (slices == 1 ? column : column / width * grain_columns + column % width);
  }

  /// Where a column starts in `x`. The spare bytes put each four columns in other banks than the last four.
  static constexpr u32 x_index(u32 column) { return column * Config::token_tile + column / 4 * 4; }
  static constexpr u32 x_offset(u32 column) { return sizeof(float) * x_index(column); }

  // A gated layer's rows are two weights interleaved, and a band has rows of only one.
  static constexpr int interleaved = Config::gated ? 2 : 1;
  static constexpr int band_of(u32 row) {
    return row / (interleaved * Config::band_rows) * interleaved + row % interleaved;
  }
  static constexpr int row_of(int band, int i) {
    return (band / interleaved * Config::band_rows + i) * interleaved + band % interleaved;
  }
  static constexpr bool starts_band(u32 row) { return row / interleaved % Config::band_rows == 0; }

  alignas(16) float x[ceil_div(columns, 32) * (32 * Config::token_tile + 32)];
  alignas(16) float values[row_values][Config::row_tile];
  alignas(16) u32 offsets[Config::expands ? 1 : runs][Config::row_tile / Config::band_rows];  ///< In bytes.
};

}  // namespace kernels
