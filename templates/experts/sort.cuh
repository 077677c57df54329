// Sorts the pairs by expert, with a counting sort, and cuts each expert's rows into segments.
//
//   rows       | expert 0            | expert 2 | expert 3  |
//   segments   | 0        | 1        | 2        | 3         |
//
// A block counts all the pairs, so that blocks share nothing, and then places its own share. Their order within an
// expert may vary, but no product depends on a token's place in its tile, so no bit of the result does.
#pragma once

#include "experts/routes.cuh"

namespace kernels {

template <class Config>
class SortBlock {
  static constexpr int bins = Config::experts + 1;  ///< The last is for pairs whose expert is elsewhere.
  static constexpr int lane_bins = ceil_div(Config::experts, warp_size);

  struct Shared {
    int before[bins];  ///< Counts the pairs of earlier blocks, and `rest` the others.
    int rest[bins];
    int next_rows[bins];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

 public:
  explicit SortBlock(const SortArguments& arguments) : arguments_(arguments) {}

  void run() const {
    const int pairs = arguments_.routes.pairs;
    const int share = ceil_div(pairs, ptx::block_count());
    const int first = ptx::block_index() * share;
    const int warp = ptx::thread_index() / warp_size;

    for (int bin = ptx::thread_index(); bin < bins; bin += Config::threads)
      shared().before[bin] = shared().rest[bin] = 0;
    ptx::sync_block();
    ptx::wait_for_previous_kernel();
    for_each_pair(0, pairs,
                  [&](int pair, int bin) { ptx::count_up((pair < first ? shared().before : shared().rest) + bin); });
    ptx::sync_block();
    if (warp == 0) find_first_rows();
    if (warp == 1 && ptx::block_index() == 0) list_segments(arguments_.lists[0], arguments_.token_tiles[0]);
    if (warp == 2 && ptx::block_index() == 0) list_segments(arguments_.lists[1], arguments_.token_tiles[1]);
    ptx::sync_block();
    for_each_pair(first, smaller(first + share, pairs), [&](int pair, int bin) {
      arguments_.pair_rows[pair] = bin < Config::experts ? ptx::count_up(&shared().next_rows[bin]) : nowhere;
    });
  }

 private:
  static Shared& shared() { return ptx::shared_memory<Shared>(); }
  static int rows_of(int bin) { return shared().before[bin] + shared().rest[bin]; }

  template <class Visit>
  void for_each_pair(int first, int end, Visit visit) const {
    constexpr int loads_in_flight = 8;
#pragma unroll 1
    for (int pair = first + ptx::thread_index(); pair < end; pair += loads_in_flight * Config::threads) {
      int found[loads_in_flight];
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i)
        found[i] = expert_of<Config>(arguments_.routes, smaller(pair + i * Config::threads, end - 1));
#pragma unroll
      for (int i = 0; i < loads_in_flight; ++i) {
        if (pair + i * Config::threads < end) visit(pair + i * Config::threads, found[i]);
      }
    }
  }

  /// A lane owns adjacent experts.
  template <class Visit>
  static void for_each_own_bin(Visit visit) {
    const int first = ptx::thread_index() % warp_size * lane_bins;
#pragma unroll 8
    for (int i = 0; i < lane_bins; ++i) {
      if (first + i < Config::experts) visit(first + i);
    }
  }

  /// Of the experts that earlier lanes own.
  template <class Size>
  static int total_before(Size size_of) {
    int own = 0;
    for_each_own_bin([&](int bin) { own += size_of(bin); });
    return static_cast<int>(ptx::sum_up_to_lane(own)) - own;
  }

  static void find_first_rows() {
    int row = total_before(rows_of);
    for_each_own_bin([&](int bin) {
      shared().next_rows[bin] = row + shared().before[bin];
      row += rows_of(bin);
    });
  }

  static void list_segments(const SegmentList& list, int token_tile) {
    int row = total_before(rows_of);
    int index = total_before([&](int bin) { return ceil_div<u32>(rows_of(bin), token_tile); });
    for_each_own_bin([&](int bin) {
      const int end = row + rows_of(bin);
#pragma unroll 1
      for (; row < end; row += token_tile)
        list.segments[index++] = {row, static_cast<u16>(bin), static_cast<u16>(smaller(token_tile, end - row))};
      row = end;
    });
    if (ptx::thread_index() % warp_size == warp_size - 1) *list.count = index;
  }

  const SortArguments& arguments_;
};

template <class Config>
void sort_pairs(const SortArguments& arguments) {
  SortBlock<Config>(arguments).run();
}

}  // namespace kernels
