// A row's kept weights in a tile's columns, from layouts/records.cuh.
#pragma once

#include "linear/gradient/arguments.cuh"
#include "linear/records/record_parts.cuh"
#include "linear/records/record_weights.cuh"

namespace kernels {

/// A load brings `LoadValues`. The two lanes of a row take turns at parts of `PartGroups` groups. If that is zero, a
/// group has too many values to walk, and they look for each load's columns among its grains.
template <class Weights, int PartGroups, int LoadValues>
class ScatteredRecords : public Weights {
  using Values = StoredValues<Weights, LoadValues>;
  static constexpr RecordLayout layout() { return Weights::layout(); }
  static constexpr int grain = layout().grain_columns;
  static constexpr int group_columns = layout().group * grain;
  static constexpr int group_values = layout().keep * grain;

 public:
  template <class Visit>
  static void scatter(const u8* weights, int row, u32 tile_column, int half, Visit visit) {
    constexpr int width = PartGroups > 0 ? PartGroups * group_columns : LoadValues;
    constexpr bool shares_scale =
        !Weights::Scaling::layout().has_columns && Weights::Scaling::layout().group_columns % width == 0;
#pragma unroll 8
    for (int turn = 0; turn < ceil_div(spans_in_tile(width), 2); ++turn) {
      const u32 in_tile = (2 * turn + half) * width - (scattered_columns % width == 0 ? 0 : tile_column % width);
      const u32 first = tile_column + in_tile;
      const RecordPlace<Weights> record(weights, row, smaller<u32>(first / layout().columns(), layout().steps() - 1));
      const auto visit_code = [&](u32 offset, float code) {
        visit(in_tile + offset, Weights::operand(weights, row, first + (shares_scale ? 0 : offset), code));
      };
      if constexpr (PartGroups > 0) {
        walk(record, first, visit_code);
      } else {
        search(record, first, visit_code);
      }
    }
  }

 private:
  // Both count the columns that they visit from the one that they are given.

  template <class Visit>
  static void walk(RecordPlace<Weights> record, u32 first_column, Visit visit) {
    const u32 first_group = first_column / group_columns % layout().groups;
    const auto positions = StoredPositions<Weights, PartGroups>::load(record, first_group, false);
    Values values[PartGroups * group_values / LoadValues];
    const auto first_value = [&](int load) { return first_group * group_values + load * LoadValues; };
#pragma unroll
    for (int i = 0; i < sizeof(values) / sizeof(Values); ++i) values[i] = Values::load(record, first_value(i), false);
#pragma unroll
    for (int group = 0; group < PartGroups; ++group) {
      KeptGrains<Weights> kept = positions.kept_grains(first_group, group);
      u32 column = 0;
#pragma unroll
      for (int i = 0; i < group_values; ++i, ++column) {
        if (i % grain == 0) column = group * group_columns + kept.next() * grain;
        const int load = (group * group_values + i) / LoadValues;
        visit(column, values[load].code(first_value(load), (group * group_values + i) % LoadValues));
      }
    }
  }

  template <class Visit>
  static void search(RecordPlace<Weights> record, u32 column, Visit visit) {
    const u32 group = column / group_columns % layout().groups;
    const int position = column / grain % layout().group;
    KeptGrains<Weights> kept = StoredPositions<Weights, 1>::load(record, group, false).kept_grains(group, 0);
    u64 mask = layout().masked ? kept.left : 0;
#pragma unroll
    for (int i = 0; i < (layout().masked ? 0 : layout().keep); ++i) mask |= u64{1} << kept.next();
    const bool is_kept = mask >> position & 1;
    const int earlier = is_kept ? ptx::count_bits(mask & ((u64{1} << position) - 1)) : 0;
    const u32 first_value = group * group_values + earlier * grain + column % grain;
    const Values values = Values::load(record, first_value, false);
    const u32 start = is_kept ? 0 : scattered_columns;  // Outside the tile, which saves a branch.
#pragma unroll
    for (int i = 0; i < LoadValues; ++i) visit(start + i, values.code(first_value, i));
  }
};

}  // namespace kernels
