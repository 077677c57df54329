#include "formats/edge_set.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "formats/integers.hpp"

namespace nmgen {
namespace {

/// Sorts stably by the id that starts at bit `shift`, and is below `nodes`.
void radix_sort(std::vector<uint64_t>& keys, std::vector<uint64_t>& spare, int shift, int64_t nodes) {
  constexpr int widest_digit = 11;  // The lines being written to still fit the cache.
  const auto id_of = [=](uint64_t key) { return static_cast<uint32_t>(key >> shift); };
  if (std::ranges::is_sorted(keys, {}, id_of)) return;
  const int id_bits = std::bit_width(static_cast<uint64_t>(nodes - 1));
  const int digit_bits = ceil_div(id_bits, ceil_div(id_bits, widest_digit));
  spare.resize(keys.size());
  for (int bit = 0; bit < id_bits; bit += digit_bits) {
    const auto digit_of = [=](uint64_t key) { return id_of(key) >> bit & ((1U << digit_bits) - 1); };
    std::vector<uint32_t> places(size_t{1} << digit_bits);
    for (const uint64_t key : keys) ++places[digit_of(key)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
    for (const uint64_t key : keys) spare[places[digit_of(key)]++] = key;
    keys.swap(spare);
  }
}

}  // namespace

HostGraph EdgeSet::to_graph(int64_t rows, int64_t columns) && {
  if (!std::ranges::is_sorted(keys_)) {
    std::vector<uint64_t> spare;
    radix_sort(keys_, spare, 0, columns);
    radix_sort(keys_, spare, 32, rows);
  }
  keys_.erase(std::unique(keys_.begin(), keys_.end()), keys_.end());
  HostGraph graph{rows, columns, std::vector<int32_t>(keys_.size()), std::vector<int32_t>(keys_.size())};
  for (size_t edge = 0; edge < keys_.size(); ++edge) {
    graph.sources[edge] = static_cast<int32_t>(keys_[edge]);
    graph.targets[edge] = static_cast<int32_t>(keys_[edge] >> 32);
  }
  return graph;
}

}  // namespace nmgen
