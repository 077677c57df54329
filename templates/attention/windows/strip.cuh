// A warp's products for its strip of 16 rows. As `mma` has it, lane 4g + t holds rows g and g + 8, and of every eight
// columns or features, 2t and 2t + 1.
#pragma once

#include "attention/windows/pipeline.cuh"
#include "ptx/mma.cuh"

namespace kernels {

/// The places in the window of a lane's two rows, and of its columns.
inline int window_row(int own) {
  return ptx::thread_index() / warp_size * 16 + 8 * own + ptx::thread_index() % warp_size / 4;
}
inline int window_column(int own) { return own / 2 * 8 + own % 2 + ptx::thread_index() % 4 * 2; }

/// A lane's part of a strip with `Width` columns.
template <int Width>
struct Strip {
  static constexpr int lane_columns = Width / 4;

  struct Row {
    float at[lane_columns];
  };

  float at[Width / 8][4] = {};

  float& operator()(int row, int column) { return at[column / 2][2 * row + column % 2]; }

  Row of_row(int row) {
    Row values;
#pragma unroll
    for (int i = 0; i < lane_columns; ++i) values.at[i] = (*this)(row, i);
    return values;
  }
};

template <class Config>
using Scores = Strip<Config::step>;

template <class Config>
using FeatureSums = Strip<8 * SharedRow<Config>::chunks>;

/// The warp's rows of q, in registers.
template <class Config>
class Queries {
  using Row = SharedRow<Config>;
  static constexpr int depth = Row::chunks / 2;

 public:
  explicit Queries(const Row* window) {
    const int lane = ptx::thread_index() % warp_size;
    const Row& row = window[ptx::thread_index() / warp_size * 16 + lane % 16];
#pragma unroll
    for (int k = 0; k < depth; ++k) fragments_[k] = ptx::load_matrices(row.at + 2 * k + lane / 16);
  }

  /// Each one's dot product with each of a step's keys.
  Scores<Config> times(const Row* keys) const {
    const int lane = ptx::thread_index() % warp_size;
    const Row* rows = keys + lane / 16 * 8 + lane % 8;
    Scores<Config> products;
#pragma unroll
    for (int k = 0; k < depth; ++k) {
#pragma unroll
      for (int eight = 0; eight < Config::step / 8; eight += 2) {
        const Words4 b = ptx::load_matrices(rows[8 * eight].at + 2 * k + lane / 8 % 2);
        ptx::mma<typename Config::Value>(products.at[eight], fragments_[k], b.at[0], b.at[1]);
        ptx::mma<typename Config::Value>(products.at[eight + 1], fragments_[k], b.at[2], b.at[3]);
      }
    }
    return products;
  }

 private:
  Words4 fragments_[depth];
};

/// Adds a step's values to the sums, each times its weight, rounded to 16 bits.
template <class Config>
void add_weighted(FeatureSums<Config>& sums, const Scores<Config>& weights, const SharedRow<Config>* values) {
  using T = typename Config::Value;
  const int lane = ptx::thread_index() % warp_size;
#pragma unroll
  for (int k = 0; k < Config::step / 16; ++k) {
    Words4 a;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = weights.at[2 * k + i / 2] + i % 2 * 2;
      a.at[i] = ptx::round_to_pair<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (int eight = 0; eight < SharedRow<Config>::chunks; eight += 2) {
      const Words4 b = ptx::load_transposed_matrices(values[16 * k + lane % 16].at + eight + lane / 16);
      ptx::mma<T>(sums.at[eight], a, b.at[0], b.at[1]);
      ptx::mma<T>(sums.at[eight + 1], a, b.at[2], b.at[3]);
    }
  }
}

/// Adds a step's values that are not finite to the sums of the rows that have an edge to them, and leaves zeros in
/// their place. The whole block calls it.
template <class Config>
void isolate_non_finite(FeatureSums<Config>& sums, SharedRow<Config>* values, const u32 (*edges)[window_rows]) {
  using T = typename Config::Value;
  constexpr int features = 8 * SharedRow<Config>::chunks;
  const auto value = [&](int column, int feature) -> T& { return reinterpret_cast<T*>(values + column)[feature]; };
  const auto is_finite = [](float number) { return 0 * number == 0; };
#pragma unroll 1
  for (int column = 0; column < Config::step; ++column) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if ((edges[column / 32][window_row(row)] >> column % 32 & 1) == 0) continue;
#pragma unroll
      for (int i = 0; i < sums.lane_columns; ++i) {
        const float own = ptx::to_float(value(column, window_column(i)));
        if (!is_finite(own)) sums(row, i) += own;
      }
    }
  }
  ptx::sync_block();
#pragma unroll 1
  for (int i = ptx::thread_index(); i < Config::step * features; i += Config::threads) {
    if (T& own = value(i / features, i % features); !is_finite(ptx::to_float(own))) own = {};
  }
  ptx::sync_block();
}

/// Which of a lane's scores in a step are edges.
template <class Config>
class LaneEdges {
  static constexpr int words = Config::step / 32;

 public:
  explicit LaneEdges(const u32 (*edges)[window_rows]) {
#pragma unroll
    for (int i = 0; i < 2 * words; ++i) bits_[i % 2][i / 2] = edges[i / 2][window_row(i % 2)] >> window_column(0);
  }

  bool operator()(int row, int column) const {
    return (bits_[row][column / 8] >> (column % 8 / 2 * 8 + column % 2) & 1) != 0;
  }

 private:
  u32 bits_[2][words];
};

}  // namespace kernels
