// Joins the pieces of split rows, in a fixed order. Each `ways` adjacent threads own `vector` adjacent features of one
// sum of one head, and take its pieces in turn, since the longest row's chain of loads shows in the time.
#pragma once

#include "attention/destination.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
void merge(const AttentionArguments& arguments) {
  constexpr int in_flight = 8;
  constexpr int width = Config::sums * Config::d;
  constexpr int head_threads = width / Config::vector;
  using Floats = Packed<fp32, Config::vector>;

  const int ways = merging_ways(i64{arguments.index.split_count} * Config::piece_rows * Config::heads * head_threads);
  const int way = ways == 1 ? 0 : ptx::thread_index() % most_merging_ways;
  const i64 place_in_grid = i64{ptx::block_index()} * Config::threads + ptx::thread_index();
  const i64 thread = ways == 1 ? place_in_grid : place_in_grid / most_merging_ways;
  const int feature = thread % head_threads * Config::vector;
  const int head = thread / head_threads % Config::heads;
  const int offset = thread / head_threads / Config::heads % Config::piece_rows;
  const i64 split = thread / head_threads / Config::heads / Config::piece_rows;

  const bool has_work = split < arguments.index.split_count;
  const Piece slots = has_work ? read_piece(arguments.index.split_rows + split) : Piece{};
  const int row = has_work ? row_of<Config>(arguments.index, slots, offset) : -1;
  ptx::wait_for_previous_kernel();

  Softmax softmax;
  float sums[Config::vector] = {};
  const auto raise_to = [&](float top) {
    const float decay = softmax.raise_to(top);
    for (float& sum : sums) sum *= decay;
  };
  for (int first = slots.begin + way; row >= 0 && first < slots.end; first += in_flight * ways) {
    Floats parts[in_flight] = {};
    SoftmaxTotals totals[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      totals[i] = {no_score(), 0};
      const int slot = first + i * ways;
      if (slot >= slots.end) continue;
      const i64 place = partial_place<Config>(slot, offset, head);
      parts[i] = *reinterpret_cast<const Floats*>(arguments.partial_sums + place * width + feature);
      if constexpr (Config::is_forward) totals[i] = arguments.partial_totals[place];
    }
    if constexpr (Config::is_forward) {
      float top = no_score();
#pragma unroll
      for (const SoftmaxTotals& own : totals) top = ptx::larger(top, own.top);
      raise_to(top);
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const float weight = Config::is_forward ? softmax.add(totals[i].top, totals[i].total) : 1;
#pragma unroll
      for (int j = 0; j < Config::vector; ++j) sums[j] += parts[i][j] * weight;
    }
  }
  for (int distance = 1; distance < ways; distance *= 2) {
    if constexpr (Config::is_forward) {
      raise_to(ptx::exchange(softmax.totals.top, distance));
      softmax.totals.total += ptx::exchange(softmax.totals.total, distance);
    }
    for (float& sum : sums) sum += ptx::exchange(sum, distance);
  }
  if (row < 0 || way > 0) return;

  const Destination<Config> destination(arguments, row, -1, offset, head);
  const float factor = Config::is_forward ? destination.finish(softmax, feature == 0) : 1;
  destination.template store<Config::vector, Config::d>(feature / Config::d, feature % Config::d, sums, factor);
}

}  // namespace kernels
