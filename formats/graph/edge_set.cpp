#include "formats/graph/edge_set.hpp"

#include <algorithm>
#include <bit>

#include "support/errors.hpp"
#include "support/integers.hpp"

namespace nmgen {
namespace {

constexpr int64_t block_edges = 1 << 16;

/// Edges are first dealt into bands of rows, of about this many, which are then sorted within the cache.
constexpr int64_t band_edges = 1 << 13;

/// A pass deals to at most 2^11 places, so that the lines that it writes stay in the cache.
constexpr int widest_digit = 11;

int bits_below(int64_t limit) { return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(limit, 1) - 1)); }

/// The keys differ only in their lowest `bits`.
void radix_sort(std::vector<uint64_t>& keys, std::vector<uint64_t>& spare, int bits) {
  if (std::ranges::is_sorted(keys)) return;
  const int digit_bits = ceil_div(bits, ceil_div(bits, widest_digit));
  spare.resize(keys.size());
  for (int bit = 0; bit < bits; bit += digit_bits) {
    const auto digit_of = [=](uint64_t key) { return key >> bit & ((1U << digit_bits) - 1); };
    std::vector<uint32_t> places(size_t{1} << digit_bits);
    for (const uint64_t key : keys) ++places[digit_of(key)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
    for (const uint64_t key : keys) spare[places[digit_of(key)]++] = key;
    keys.swap(spare);
  }
}

/// Sorts each band of 2^`row_bits` rows, and closes the gaps that repeated edges leave.
void sort_bands(HostGraph& graph, const std::vector<int64_t>& band_ends, int row_bits, Repeats repeats) {
  const int column_bits = bits_below(graph.columns);
  std::vector<uint64_t> keys;
  std::vector<uint64_t> spare;
  int64_t read = 0;
  int64_t written = 0;
  for (const int64_t end : band_ends) {
    keys.resize(end - read);
    for (uint64_t& key : keys) {
      key = int64_t{graph.targets[read]} << column_bits | graph.sources[read];
      ++read;
    }
    radix_sort(keys, spare, row_bits + column_bits);
    if (repeats == Repeats::merged) keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
    for (const uint64_t key : keys) {
      graph.sources[written] = static_cast<int32_t>(key & ((1U << column_bits) - 1));
      graph.targets[written] = static_cast<int32_t>(key >> column_bits);
      ++written;
    }
  }
  graph.sources.resize(written);
  graph.targets.resize(written);
}

}  // namespace

void EdgeSet::add_block() {
  room_ = std::min(block_edges, max_edges / (undirected_ ? 2 : 1) - capacity_);
  if (room_ == 0) fail("there are more edges than the limit of {}", max_edges);
  capacity_ += room_;
  blocks_.emplace_back().reserve(room_);
}

template <class Visit>
void EdgeSet::for_each_edge(Visit visit) const {
  for (const std::vector<Edge>& block : blocks_) {
    for (const auto [source, target] : block) {
      visit(source, target);
      if (undirected_ && source != target) visit(target, source);
    }
  }
}

HostGraph EdgeSet::to_graph(int64_t rows, int64_t columns) && {
  const int64_t most_edges = (capacity_ - room_) * (undirected_ ? 2 : 1);
  const int row_bits = std::max(bits_below(rows) - std::min(bits_below(most_edges / band_edges), widest_digit), 0);
  std::vector<int64_t> places((rows >> row_bits) + 1);
  for_each_edge([&](int32_t, int32_t target) { ++places[target >> row_bits]; });
  const int64_t edges = std::reduce(places.begin(), places.end());
  std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});

  HostGraph graph{rows, columns, std::vector<int32_t>(edges), std::vector<int32_t>(edges)};
  for_each_edge([&](int32_t source, int32_t target) {
    const int64_t place = places[target >> row_bits]++;
    graph.sources[place] = source;
    graph.targets[place] = target;
  });
  blocks_.clear();
  sort_bands(graph, places, row_bits, repeats_);
  return graph;
}

}  // namespace nmgen
