// Small batches on the CUDA cores, for records whose grains are several columns wide. A group may have any width.
//
// A block owns 32 rows by `token_tile` tokens, a warp all of that for some steps of k (linear/sliced_tile.cuh), and a
// lane one row. A step is `step_grains` of a group's kept grains, or `step_width` columns of one. A lane reads x only
// at the grains that its row keeps, straight from global memory, where the rows of a grain share each load.
//
//   row      | . . . . | a b c d | . . . . | e f g h | i j k l | . . . . | m n o p |
//   steps              | 0                           | 1                           |
#pragma once

#include "linear/records/record_parts.cuh"
#include "linear/sliced_tile.cuh"

namespace kernels {

template <class Config>
struct GrainsMainloop {
  using T = typename Config::Value;
  using Weights = typename Config::Weights;
  using Tile = SlicedTile<Config>;
  using Values = StoredValues<Weights, Config::load_values>;
  using Positions = StoredPositions<Weights, 1>;
  using Run = Packed<T, Config::run_values>;  ///< Adjacent columns of x.
  static_assert(Config::row_tile == warp_size);

  static constexpr int keep = Weights::layout().keep;
  static constexpr int grain_columns = Weights::layout().grain_columns;
  static constexpr int group_columns = Weights::layout().group * grain_columns;
  static constexpr int width = Config::step_width;
  static constexpr int values = Config::step_grains * width;
  static constexpr int slices = ceil_div(grain_columns, width);
  static constexpr int group_steps = ceil_div(keep, Config::step_grains) * slices;
  static constexpr int steps = ceil_div(Config::k, group_columns) * group_steps;

  struct Step {
    u32 index;

    u32 group() const { return index / group_steps; }
    u32 group_in_record() const { return group() % Weights::layout().groups; }
    u32 first_kept() const { return index % group_steps / slices * Config::step_grains; }
    u32 first_in_grain() const { return index % slices * width; }

    /// Which value of its record the step's value `i` is.
    u32 value_index(int i) const {
      return (group_in_record() * keep + first_kept()) * grain_columns + first_in_grain() + i;
    }

    /// The last step of a group or of a grain may be short.
    bool has_value(int i) const {
      return (keep % Config::step_grains == 0 || first_kept() + i / width < keep) &&
             (grain_columns % width == 0 || first_in_grain() + i < grain_columns);
    }
  };

  struct Loaded {
    Step step;
    Positions positions;
    Values values[GrainsMainloop::values / Config::load_values];
  };

  const LinearArguments& arguments;
  const Tile& tile;
  int row = smaller(tile.first_row + tile.lane, Config::n - 1);
  const T* x = static_cast<const T*>(arguments.x) + tile.first_token * arguments.x_stride;
  bool is_aligned =
      reinterpret_cast<u64>(arguments.x) % sizeof(Run) == 0 && arguments.x_stride % Config::run_values == 0;
  Loaded loaded[Config::depth];
  float accum[Config::token_tile];

  void load_weights(int slot, int ahead) {
    const Step step{static_cast<u32>(tile.first_step + ahead)};
    const RecordPlace<Weights> record(arguments.weights, row, step.group() / Weights::layout().groups);
    loaded[slot].step = step;
    loaded[slot].positions = Positions::load(record, step.group_in_record(), /*streams=*/true);
#pragma unroll
    for (int i = 0; i < values; i += Config::load_values) {
      loaded[slot].values[i / Config::load_values] =
          step.has_value(i) ? Values::load(record, step.value_index(i), /*streams=*/true) : Values{};
    }
  }

  // Where x is needed is not known until the positions have come.
  void load_x(int, int) {}
  void skip() {}

  void multiply(int slot) {
    const Step step = loaded[slot].step;
    KeptGrains<Weights> kept = loaded[slot].positions.kept_grains(step.group_in_record(), 0);
    if constexpr (Config::step_grains < keep) kept.skip(step.first_kept());
    int columns[values];
    float weights[values];
#pragma unroll
    for (int i = 0; i < values; ++i) {
      columns[i] = i % width > 0 ? columns[i - 1] + 1
                                 : step.group() * group_columns + kept.next() * grain_columns + step.first_in_grain();
      const int in_load = i % Config::load_values;
      const float code = loaded[slot].values[i / Config::load_values].code(step.value_index(i - in_load), in_load);
      weights[i] = Weights::operand(arguments.weights, row, columns[i], code);
    }
    is_aligned ? accumulate<Config::run_values>(step, columns, weights) : accumulate<1>(step, columns, weights);
  }

  /// x comes `Count` columns at a time.
  template <int Count>
  void accumulate(Step step, const int (&columns)[values], const float (&weights)[values]) {
#pragma unroll
    for (int token = 0; token < Config::token_tile; ++token) {
      const T* own_x = x + (token < tile.tokens ? token : 0) * arguments.x_stride;
#pragma unroll
      for (int first = 0; first < values; first += Count) {
        const int in_grain = first % width;
        const auto* from = reinterpret_cast<const Packed<T, Count>*>(own_x + columns[first - in_grain] + in_grain);
        const bool exists = step.has_value(first) && (Config::k % group_columns == 0 || columns[first] < Config::k);
        const Packed<T, Count> run = exists ? *from : Packed<T, Count>{};
#pragma unroll
        for (int i = 0; i < Count; ++i) accum[token] += weights[first + i] * run[i];
      }
    }
  }

  void leave_accum() {
#pragma unroll
    for (int token = 0; token < Config::token_tile; ++token) {
      tile.accum(token, tile.lane / 2).at[tile.lane % 2] = accum[token];
    }
  }
};

template <class Config>
void grains(const LinearArguments& arguments) {
  static_assert(GatherWeights<typename Config::Weights>);
  run_sliced<GrainsMainloop<Config>>(arguments);
}

}  // namespace kernels
