// The input's gradient of an fp32 layer, on the CUDA cores.
//
// A block owns 128 columns of dx by `token_tile` tokens. In a step, its threads copy 64 columns of dy to shared memory,
// and each warp scatters a slice of the rows that they meet. A thread multiplies four pairs of columns, 16 apart, by
// every fourth token of half the tile.
#pragma once

#include "linear/gradient/scattered.cuh"
#include "linear/rasterisation.cuh"

namespace kernels {

template <class Config>
class PlainGradient {
  using Order = Rasterisation<Config::k, Config::column_tile, Config::token_tile>;
  using Slice = DenseSlice<Config>;
  static constexpr int tokens = Config::token_tile / 8;
  static constexpr int columns = 8;
  static constexpr int pieces = gradient_step / 4;
  using Sums = float[tokens][columns];

  struct Shared {
    Slice slices[gradient_step / gradient_slice];
    Words4 dy[Config::token_tile][pieces + 1];  ///< The last moves each token to other banks.
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes && Config::threads == 4 * warp_size);

 public:
  explicit PlainGradient(const GradientArguments& call) : call_(call) {}

  void run() const {
    Sums accum = {};
#pragma unroll 1
    for (int first = 0; first < call_.dy_columns; first += gradient_step) {
      ptx::sync_block();
      copy_dy(first);
      shared().slices[warp_].fill(call_, first + warp_ * gradient_slice, corner_.row);
      ptx::wait_for_copies<0>();
      ptx::sync_block();

      Sums sums = {};  // Short sums round less.
#pragma unroll 1
      for (int slice = 0; slice < gradient_step / gradient_slice; ++slice) multiply(slice, sums);
#pragma unroll
      for (int i = 0; i < tokens * columns; ++i) accum[i / columns][i % columns] += sums[i / columns][i % columns];
    }
    store(accum);
  }

 private:
  static Shared& shared() { return ptx::shared_memory<Shared>(); }
  int own_token(int index) const { return warp_ / 2 * 4 * tokens + thread_ / 8 % 4 + 4 * index; }
  int own_column(int index) const { return warp_ % 2 * 64 + thread_ % 8 * 2 + index / 2 * 16 + index % 2; }

  void copy_dy(int first) const {
    const int column = first + thread_ % pieces * 4;
    const bool is_inside = column < call_.dy_columns;
    const float* from =
        static_cast<const float*>(call_.dy) + corner_.token * call_.dy_stride + (is_inside ? column : 0);
#pragma unroll 1
    for (int token = thread_ / pieces; token < tokens_; token += Config::threads / pieces) {
      ptx::copy_async(&shared().dy[token][thread_ % pieces], from + token * call_.dy_stride, is_inside ? 16 : 0);
    }
    ptx::commit_copies();
  }

  void multiply(int slice, Sums& sums) const {
#pragma unroll
    for (int pair = 0; pair < gradient_slice / 2; ++pair) {
      Vector<float, 2> dy[tokens];
#pragma unroll
      for (int i = 0; i < tokens; ++i) {
        dy[i] = reinterpret_cast<const Vector<float, 2>*>(shared().dy[own_token(i)])[slice * gradient_slice / 2 + pair];
      }
#pragma unroll
      for (int column = 0; column < columns; column += 2) {
        const auto weights = *reinterpret_cast<const Vector<float, 4>*>(
            shared().slices[slice].data[Slice::place(pair)][own_column(column)]);
#pragma unroll
        for (int i = 0; i < 4 * tokens; ++i) {
          const int own = i / tokens;
          sums[i % tokens][column + own / 2] += weights.at[own] * dy[i % tokens].at[own % 2];
        }
      }
    }
  }

  void store(const Sums& accum) const {
#pragma unroll
    for (int own = 0; own < columns; ++own) {
      const int column = corner_.row + own_column(own);
      if (column >= Config::k) break;
      float* dx =
          static_cast<float*>(call_.dx) + i64{corner_.token} * Config::k + source_column<Config>(call_.weights, column);
#pragma unroll
      for (int i = 0; i < tokens; ++i) {
        if (own_token(i) < tokens_) dx[i64{own_token(i)} * Config::k] = accum[i][own];
      }
    }
  }

  const GradientArguments& call_;
  const int thread_ = ptx::thread_index();
  const int warp_ = thread_ / warp_size;
  const typename Order::Corner corner_ = Order(call_.m)[ptx::block_index()];
  const int tokens_ = static_cast<int>(smaller<i64>(Config::token_tile, call_.m - corner_.token));
};

template <class Config>
void plain_gradient(const GradientArguments& arguments) {
  ptx::wait_for_previous_kernel();
  PlainGradient<Config>(arguments).run();
}

}  // namespace kernels
