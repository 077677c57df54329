// Lists the largest few of the columns whose maxima exceed the threshold, and marks them in a mask.
//
// A block owns 32 columns. For each that exceeds the threshold, the whole block counts the columns that come before it,
// and that count is its place in the list: nothing is sorted, and blocks share nothing.
#pragma once

#include "linear/staging/arguments.cuh"
#include "linear/staging/block_reduction.cuh"
#include "ptx/numbers.cuh"

namespace kernels {

/// How many columns have a larger maximum than `maximum`, or the same one and a lower number than `column`.
template <class Config>
int columns_before(const float* maxima, float maximum, int column) {
  constexpr int width = 4;
  u32 count = 0;
#pragma unroll 8
  for (int first = ptx::thread_index() * width; first < Config::k; first += Config::threads * width) {
    const auto others = *reinterpret_cast<const Vector<float, width>*>(maxima + first);
#pragma unroll
    for (int i = 0; i < width; ++i) count += others.at[i] > maximum || (others.at[i] == maximum && first + i < column);
  }
  count = block_sum<Config::threads>(count, &ptx::shared_memory<u32>());
  ptx::sync_block();
  return static_cast<int>(count);
}

template <class Config>
void choose_outliers(const StagingArguments& arguments) {
  const int first = ptx::block_index() * warp_size;
  const bool is_writer = ptx::thread_index() == 0;

  ptx::wait_for_previous_kernel();
  const float own_maximum = arguments.column_maxima[first + ptx::thread_index() % warp_size];

  u32 mask = 0;
  for (int lane = 0; lane < warp_size; ++lane) {
    const float maximum = ptx::as_float(ptx::shuffle(ptx::as_bits(own_maximum), lane));
    if (maximum <= Config::threshold) continue;
    const int place = columns_before<Config>(arguments.column_maxima, maximum, first + lane);
    if (place >= Config::outliers) continue;
    mask |= 1U << lane;
    if (is_writer) arguments.outlier_columns[place] = first + lane;
  }
  if (is_writer) arguments.outlier_mask[ptx::block_index()] = mask;

  if (ptx::block_index() > 0) return;
  const int exceeding = columns_before<Config>(arguments.column_maxima, Config::threshold, 0);
  if (is_writer) *arguments.outlier_count = smaller(exceeding, Config::outliers);
}

}  // namespace kernels
