// A warp's products for its `strips` strips of 16 rows. As `mma` has it, lane 4g + t holds rows g and g + 8 of each
// strip, and of every eight columns or features, 2t and 2t + 1.
#pragma once

#include "attention/windows/ring.cuh"
#include "ptx/mma.cuh"

namespace kernels {

/// A lane's part of a matrix with `Width` columns and the warp's rows.
template <class Config, int Width>
struct WarpMatrix {
  static constexpr int lane_rows = 2 * Config::strips;
  static constexpr int lane_columns = Width / 4;

  float at[Config::strips][Width / 8][4] = {};

  float& operator()(int row, int column) { return at[row / 2][column / 2][row % 2 * 2 + column % 2]; }

  struct Row {
    float at[lane_columns];
  };

  Row of_row(int row) {
    Row values;
#pragma unroll
    for (int i = 0; i < lane_columns; ++i) values.at[i] = (*this)(row, i);
    return values;
  }

  /// The places in the whole matrix of the lane's own.
  static int row(int own) {
    return ptx::thread_index() / warp_size * 16 * Config::strips + 8 * own + ptx::thread_index() % warp_size / 4;
  }
  static int column(int own) { return own / 2 * 8 + own % 2 + ptx::thread_index() % 4 * 2; }
};

template <class Config>
using Scores = WarpMatrix<Config, Config::step>;

template <class Config>
using FeatureSums = WarpMatrix<Config, 8 * SharedRow<Config>::chunks>;

/// The warp's own rows of an operand, in registers.
template <class Config>
class OwnRows {
  using Row = SharedRow<Config>;
  static constexpr int depth = Row::chunks / 2;

 public:
  explicit OwnRows(const Row* window) {
    const int lane = ptx::thread_index() % warp_size;
    const Row* rows = window + ptx::thread_index() / warp_size * 16 * Config::strips + lane % 16;
#pragma unroll
    for (int i = 0; i < Config::strips * depth; ++i) {
      fragments_[i / depth][i % depth] = ptx::load_matrices(rows[i / depth * 16].at + i % depth * 2 + lane / 16);
    }
  }

  /// Each one's dot product with each of a step's rows.
  Scores<Config> times(const Row* gathered) const {
    const int lane = ptx::thread_index() % warp_size;
    const Row* rows = gathered + lane / 16 * 8 + lane % 8;
    Scores<Config> products;
#pragma unroll
    for (int k = 0; k < depth; ++k) {
#pragma unroll
      for (int eight = 0; eight < Config::step / 8; eight += 2) {
        const Words4 b = ptx::load_matrices(rows[8 * eight].at + 2 * k + lane / 8 % 2);
#pragma unroll
        for (int strip = 0; strip < Config::strips; ++strip) {
          ptx::mma<typename Config::Value>(products.at[strip][eight], fragments_[strip][k], b.at[0], b.at[1]);
          ptx::mma<typename Config::Value>(products.at[strip][eight + 1], fragments_[strip][k], b.at[2], b.at[3]);
        }
      }
    }
    return products;
  }

 private:
  Words4 fragments_[Config::strips][depth];
};

/// Adds a step's rows to the sums, each times its weight, rounded to 16 bits.
template <class Config>
void add_weighted(FeatureSums<Config>& sums, const Scores<Config>& weights, const SharedRow<Config>* gathered) {
  using T = typename Config::Value;
  const int lane = ptx::thread_index() % warp_size;
#pragma unroll
  for (int k = 0; k < Config::step / 16; ++k) {
    Words4 a[Config::strips];
#pragma unroll
    for (int i = 0; i < 4 * Config::strips; ++i) {
      const float* pair = weights.at[i / 4][2 * k + i % 4 / 2] + i % 2 * 2;
      a[i / 4].at[i % 4] = ptx::round_to_pair<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (int eight = 0; eight < SharedRow<Config>::chunks; eight += 2) {
      const Words4 b = ptx::load_transposed_matrices(gathered[16 * k + lane % 16].at + eight + lane / 16);
#pragma unroll
      for (int strip = 0; strip < Config::strips; ++strip) {
        ptx::mma<T>(sums.at[strip][eight], a[strip], b.at[0], b.at[1]);
        ptx::mma<T>(sums.at[strip][eight + 1], a[strip], b.at[2], b.at[3]);
      }
    }
  }
}

/// Which of a lane's scores in a step are edges.
template <class Config>
class LaneEdges {
  static constexpr int words = Config::step / 32;

 public:
  explicit LaneEdges(const u32 (*edges)[window_rows]) {
#pragma unroll
    for (int i = 0; i < Scores<Config>::lane_rows * words; ++i) {
      bits_[i / words][i % words] = edges[i % words][Scores<Config>::row(i / words)] >> Scores<Config>::column(0);
    }
  }

  bool operator()(int row, int column) const {
    return (bits_[row][column / 8] >> (column % 8 / 2 * 8 + column % 2) & 1) != 0;
  }

 private:
  u32 bits_[Scores<Config>::lane_rows][words];
};

}  // namespace kernels
