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
#include "linear/arguments.cuh"
#include "linear/records/record_parts.cuh"
#include "numbers/floats.cuh"
#include "ptx/thread.cuh"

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

/// Brings a step of one row through registers into a stage: its values in fp32, and its positions as offsets into x.
template <class Config>
class RowDecoder {
  using Weights = typename Config::Weights;
  using Stage = CondensedStage<Config>;

  // A step is a part of one record, or several whole ones.
  static constexpr int record_groups = Weights::layout().groups;
  static constexpr int part_groups = smaller(Config::step_groups, record_groups);
  static constexpr int parts = Config::step_groups / part_groups;
  static constexpr int part_values = Stage::kept_values / parts;
  static constexpr int records = Weights::layout().steps();
  static constexpr int load_values = Config::load_values;

  using Values = StoredValues<Weights, load_values>;
  using Positions = StoredPositions<Weights, part_groups>;

 public:
  void load(const u8* weights, int row, int step, bool streams) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      // Past the last record, any valid positions will do.
      const int index = Stage::first_group(step) / record_groups + part;
      const bool exists = records % parts == 0 || index < records;
      const RecordPlace<Weights> record(weights, row, exists ? index : records - 1);
      positions_[part] = Positions::load(record, first_in_record(step), streams);
#pragma unroll
      for (int i = 0; i < part_values; i += load_values) {
        values_[part][i / load_values] =
            exists && !Stage::is_past_grain(step, i) ? Values::load(record, value_index(step, i), streams) : Values{};
      }
    }
  }

  void store(const u8* weights, int row, int step, Stage& stage, int tile_row) const {
    if constexpr (Config::expands && Stage::kept_values < Stage::columns) {
#pragma unroll
      for (int column = 0; column < Stage::columns; ++column) stage.values[column][tile_row] = 0;
    }
    u32 offsets[Stage::runs];
#pragma unroll
    for (int group = 0; group < Config::step_groups; ++group) {
      KeptGrains<Weights> kept =
          positions_[group / part_groups].kept_grains(first_in_record(step), group % part_groups);
#pragma unroll
      for (int grain = 0; grain < Stage::keep; ++grain) {
        const int first_column = (group * Stage::group + kept.next()) * Stage::width;
#pragma unroll
        for (int i = 0; i < Stage::width; ++i) {
          const int value = (group * Stage::keep + grain) * Stage::width + i;
          const int column = first_column + i;
          stage.values[Config::expands ? column : value][tile_row] =
              Weights::operand(weights, row, Stage::layer_column(step, column), code(step, value));
          if (value % Stage::run_values == 0) offsets[value / Stage::run_values] = Stage::x_offset(column);
        }
      }
    }
    if (Config::expands || !Stage::starts_band(tile_row)) return;
#pragma unroll
    for (int run = 0; run < Stage::runs; ++run) stage.offsets[run][Stage::band_of(tile_row)] = offsets[run];
  }

 private:
  static u32 first_in_record(int step) {
    return part_groups == record_groups ? 0 : Stage::first_group(step) % record_groups;
  }

  /// Which value of its record a value of a part is.
  static u32 value_index(int step, int i) {
    const u32 grain = first_in_record(step) * Stage::keep + i / Stage::width;
    return grain * Stage::grain_columns + Stage::first_in_grain(step) + i % Stage::width;
  }

  float code(int step, int value) const {
    const int i = value % part_values;
    return values_[value / part_values][i / load_values].code(value_index(step, i - i % load_values), i % load_values);
  }

  Values values_[parts][part_values / load_values];
  Positions positions_[parts];
};

/// Brings a step of x through registers into a stage, transposed and in fp32.
///
/// A lane loads four columns of a token, and a warp 32 columns of four tokens. It stores one column at a time, and lane
/// 8t + q then writes to bank 4q + t, counted from some first one.
template <class Config>
class XTransposer {
  using T = typename Config::Value;
  using Stage = CondensedStage<Config>;
  using Four = Packed<T, 4>;
  static constexpr int tokens_at_once = Config::threads / 8;
  static constexpr int token_turns = Config::token_tile / tokens_at_once;
  static constexpr int column_turns = ceil_div(Stage::columns, 32);
  static constexpr bool has_whole_fours =
      Config::k % 4 == 0 &&
      (Stage::slices == 1 ? Stage::columns % 4 == 0 : Stage::width % 4 == 0 && Stage::grain_columns % 4 == 0);

 public:
  XTransposer(const LinearArguments& arguments, i64 first_token)
      : stride_(arguments.x_stride),
        first_row_(static_cast<const T*>(arguments.x) + first_token * stride_),
        last_token_(smaller<i64>(arguments.m - first_token, Config::token_tile) - 1),
        is_aligned_(reinterpret_cast<u64>(arguments.x) % sizeof(Four) == 0 && stride_ % 4 == 0) {}

  void load(int step) {
    if (has_whole_fours && is_aligned_) {
      for_each_four([&](Four& four, int token, int column) {
        const T* from = row_of(token) + Stage::layer_column(step, column_ + column);
        four = exists(step, column_ + column) ? *reinterpret_cast<const Four*>(from) : Four{};
      });
    } else {
      for_each_four([&](Four& four, int token, int column) { four = load_singly(step, token, column_ + column); });
    }
  }

  void store(Stage& stage) {
    float* own = stage.x + (Stage::x_index(column_) + token_);
    for_each_four([&](const Four& four, int token, int column) {
#pragma unroll
      for (int i = 0; i < 4; ++i) own[Stage::x_index(column + i) + token] = four[i];
    });
  }

 private:
  /// Tokens and columns are counted on from this thread's first.
  template <class Visit>
  void for_each_four(Visit visit) {
#pragma unroll
    for (int i = 0; i < token_turns * column_turns; ++i) {
      visit(fours_[i], i / column_turns * tokens_at_once, i % column_turns * 32);
    }
  }

  /// Tokens past m repeat the last, and their accumulators are never stored.
  const T* row_of(int token) const { return first_row_ + smaller<u32>(token_ + token, last_token_) * stride_; }

  static bool exists(int step, int column) {
    constexpr bool has_whole_steps = Config::k % Stage::spanned_columns == 0;
    return (Stage::columns % 32 == 0 || column < Stage::columns) && !Stage::is_past_grain(step, column) &&
           (has_whole_steps || Stage::layer_column(step, column) < Config::k);
  }

  Four load_singly(int step, int token, int column) const {
    const T* row = row_of(token);
    Four four = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 bits = exists(step, column + i) ? bits_of(row[Stage::layer_column(step, column + i)]) : 0;
      four.words.at[i / values_per_word<T>] |= bits << 16 * (i % values_per_word<T>);
    }
    return four;
  }

  const int token_ = ptx::thread_index() / 8;
  const int column_ = ptx::thread_index() % 8 * 4;
  const i64 stride_;
  const T* const first_row_;
  const u32 last_token_;
  const bool is_aligned_;
  Four fours_[token_turns * column_turns];
};

}  // namespace kernels
