// Brings a step of one row through registers into a stage: its values in fp32, and its positions as offsets into x.
#pragma once

#include "linear/condensed/stage.cuh"
#include "linear/records/record_parts.cuh"

namespace kernels {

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

}  // namespace kernels
