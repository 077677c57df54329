// Take one column out of a group, and in each band its place has a bar: the score that a column there must pass for its
// block to be kept. With a column of score s in that place, the group keeps a constant plus max(s, bar), which is
// (s + bar + |s - bar|) / 2. A swap changes only the last term, so its exact gain comes from four distances between
// vectors of bytes, for which CPUs have an instruction.
//
// Each round deals the groups into parties. In a party, every group offers a few places, and takes part in at most one
// swap, so that the gains stay exact.
#include "compress/column_swaps.hpp"

#include <atomic>
#include <cstdlib>
#include <numeric>

#include "formats/numbers/codecs.hpp"
#include "support/parallel.hpp"
#include "support/random.hpp"

namespace nmgen {
namespace {

// In mean absolute deviations, a byte reaches 3 below a band's mean and 7 above. A score outside that range is nearly
// always removed or always kept, wherever it goes.
constexpr double level_of_mean = 76;
constexpr double levels_per_deviation = 25;

constexpr int bands_per_run = 64;  // A cache line of each column.

std::vector<double> sums_of_magnitudes(const DenseRows& band) {
  std::vector<double> sums(band.info.k);
  with_element(band.info.dtype, [&]<class Element>(Element) {
    for (int64_t row = 0; row < band.info.n; ++row) {
      const std::byte* weights = band.row(row);
      for (int64_t column = 0; double& sum : sums) sum += std::abs(load_float<Element>(weights, column++));
    }
  });
  return sums;
}

double mean_of(std::span<const double> values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

constexpr int party_groups = 16;
constexpr int most_offers = 8;  // Of one group.
constexpr int most_rounds = 2048;
constexpr int most_idle_rounds = 32;

/// So many bands of a party stay in cache.
constexpr int tile_bands = 256;
using ByteTile = std::array<uint8_t, tile_bands>;

/// A block's sum of at most 128 scores fits.
using SumTile = std::array<int16_t, tile_bands>;

int distance(const ByteTile& a, const ByteTile& b, int bands) {
  int sum = 0;
  for (int i = 0; i < bands; ++i) sum += std::abs(a[i] - b[i]);
  return sum;
}

int offers_of(const Pattern& pattern) { return std::min(width_of(pattern), most_offers); }

class Party {
 public:
  Party(const ColumnScores& scores, const Pattern& pattern, Permutation& order, std::span<const int32_t> groups,
        Random random)
      : scores_(scores),
        pattern_(pattern),
        order_(order),
        offers_(offers_of(pattern)),
        sums_(pattern.group),
        largest_(pattern.keep + 1) {
    Permutation inside = identity_permutation(width_of(pattern));
    for (const int32_t group : groups) {
      random.shuffle(inside);
      for (int i = 0; i < offers_; ++i) places_.push_back(group * width_of(pattern) + inside[i]);
    }
    columns_.resize(places_.size());
    bars_.resize(places_.size());
    distances_.resize(places_.size() * places_.size());
  }

  /// Returns whether there was any swap to make.
  bool make_best_swaps() {
    for (int64_t first = 0; first < scores_.bands(); first += tile_bands) {
      add_distances(first, static_cast<int>(std::min<int64_t>(tile_bands, scores_.bands() - first)));
    }
    const std::vector<Swap> swaps = gainful_swaps();
    std::array<bool, party_groups> has_changed{};
    for (const Swap& swap : swaps) {
      if (has_changed[swap.first / offers_] || has_changed[swap.second / offers_]) continue;
      has_changed[swap.first / offers_] = has_changed[swap.second / offers_] = true;
      std::swap(order_[places_[swap.first]], order_[places_[swap.second]]);
    }
    return !swaps.empty();
  }

 private:
  struct Swap {
    int64_t gain;
    int first;
    int second;
  };

  void copy_tile(int place, int64_t first_band, int bands, ByteTile& tile) const {
    std::ranges::copy(scores_.column(order_[place]).subspan(first_band, bands), tile.begin());
  }

  void rank_blocks(int group, int64_t first_band, int bands) {
    for (SumTile& rank : largest_) std::fill_n(rank.begin(), bands, 0);
    for (int block = 0, place = group * width_of(pattern_); block < pattern_.group; ++block) {
      SumTile sum{};
      for (int column = 0; column < pattern_.grain_columns; ++column) {
        const uint8_t* tile = &scores_.column(order_[place++])[first_band];
        for (int i = 0; i < bands; ++i) sum[i] = static_cast<int16_t>(sum[i] + tile[i]);
      }
      sums_[block] = sum;
      for (SumTile& rank : std::span(largest_).first(std::min(block, pattern_.keep) + 1)) {
        for (int i = 0; i < bands; ++i) {
          // With std::min beside std::max, GCC makes a branch of the two and vectorises neither.
          const int16_t held = rank[i], offered = sum[i], larger = std::max(held, offered);
          rank[i] = larger;
          sum[i] = static_cast<int16_t>(held + offered - larger);
        }
      }
    }
  }

  /// Of a place in the group that was ranked last. No score lies outside a byte, so clamping changes no gain.
  ByteTile bar_of(int place, const ByteTile& column, int bands) const {
    const SumTile& own = sums_[place / pattern_.grain_columns % pattern_.group];
    const SumTile& last_kept = largest_[pattern_.keep - 1];
    const SumTile& first_removed = largest_[pattern_.keep];
    ByteTile bar{};
    for (int i = 0; i < bands; ++i) {
      const int16_t kept = last_kept[i], removed = first_removed[i];
      const auto level = static_cast<int16_t>((own[i] >= kept ? removed : kept) - own[i] + column[i]);
      bar[i] = static_cast<uint8_t>(std::min<int16_t>(std::max<int16_t>(level, 0), 255));
    }
    return bar;
  }

  void add_distances(int64_t first_band, int bands) {
    for (size_t i = 0; i < places_.size(); ++i) {
      if (i % offers_ == 0) rank_blocks(places_[i] / width_of(pattern_), first_band, bands);
      copy_tile(places_[i], first_band, bands, columns_[i]);
      bars_[i] = bar_of(places_[i], columns_[i], bands);
    }
    auto total = distances_.begin();
    for (const ByteTile& bar : bars_) {
      for (const ByteTile& column : columns_) *total++ += distance(bar, column, bands);
    }
  }

  /// The best comes first.
  std::vector<Swap> gainful_swaps() const {
    const auto between = [&](int bar, int column) { return distances_[bar * places_.size() + column]; };
    std::vector<Swap> swaps;
    for (int i = 0; i < std::ssize(places_); ++i) {
      for (int j = 0; j < i / offers_ * offers_; ++j) {
        const int64_t gain = between(i, j) + between(j, i) - between(i, i) - between(j, j);
        if (gain > 0) swaps.push_back({gain, i, j});
      }
    }
    std::ranges::stable_sort(swaps, std::greater{}, &Swap::gain);
    return swaps;
  }

  const ColumnScores& scores_;
  Pattern pattern_;
  Permutation& order_;
  int offers_;
  std::vector<int> places_;         ///< In `order_`, group by group.
  std::vector<int64_t> distances_;  ///< [bar, column], of those places.

  // For one tile of bands.
  std::vector<ByteTile> columns_;
  std::vector<ByteTile> bars_;
  std::vector<SumTile> sums_;     ///< Of each block of one group.
  std::vector<SumTile> largest_;  ///< The same in descending order, down to the first that is removed.
};

/// The vector instructions that a round spends on one group.
int64_t round_cost(const Pattern& pattern, int64_t bands) {
  constexpr int pair_overhead = 8;
  const int64_t vectors = bands / ColumnScores::lanes;
  const int pairs = offers_of(pattern) * offers_of(pattern) * party_groups;
  const int ranking = 4 * pattern.group * (pattern.keep + 1) + 2 * width_of(pattern);
  return pairs * (vectors + pair_overhead) + ranking * vectors;
}

}  // namespace

ColumnScores::ColumnScores(std::span<const DenseRows> weights) {
  std::vector<DenseRows> bands;
  for (const DenseRows& weight : weights) {
    for (int64_t index = 0; index < weight.info.bands(); ++index) bands.push_back(weight.band(index));
  }
  const int64_t k = weights.front().info.k;
  bands_ = round_up(std::ssize(bands), lanes);
  scores_.resize(k * bands_);

  std::vector<double> means(bands.size());
  std::vector<double> deviations(bands.size());
  parallel_for(std::ssize(bands), [&](int64_t band) {
    std::vector<double> sums = sums_of_magnitudes(bands[band]);
    const double mean = means[band] = mean_of(sums);
    for (double& sum : sums) sum = std::abs(sum - mean);
    deviations[band] = mean_of(sums);
  });
  const double deviation = mean_of(deviations);
  if (deviation == 0) return;

  parallel_runs(std::ssize(bands), bands_per_run,
                [&, scale = levels_per_deviation / deviation](int64_t first, int64_t end) {
                  std::vector<uint8_t> run(k * bands_per_run);
                  for (int64_t band = first; band < end; ++band) {
                    const double offset = level_of_mean - means[band] * scale;
                    for (uint8_t* to = &run[(band - first) * k]; const double sum : sums_of_magnitudes(bands[band])) {
                      *to++ = static_cast<uint8_t>(std::clamp(sum * scale + offset, 0.0, 255.0));
                    }
                  }
                  for (int64_t column = 0; column < k; ++column) {
                    uint8_t* to = &scores_[column * bands_ + first];
                    for (int64_t band = 0; band < end - first; ++band) to[band] = run[band * k + column];
                  }
                });
}

void swap_columns(const ColumnScores& scores, const Pattern& pattern, int64_t budget, Permutation& order) {
  Permutation groups = identity_permutation(std::ssize(order) / width_of(pattern));
  const int64_t count = std::ssize(groups);
  if (count < 2) return;
  const int64_t parties = ceil_div(count, party_groups);
  const int64_t rounds = std::min<int64_t>(ceil_div(budget, count * round_cost(pattern, scores.bands())), most_rounds);
  Random random(1);
  std::atomic<int> last_gain = 0;
  for (int round = 0; round < rounds && round - last_gain < most_idle_rounds; ++round) {
    random.shuffle(groups);
    parallel_for(parties, [&](int64_t party) {
      const std::span members(groups.begin() + party * count / parties, groups.begin() + (party + 1) * count / parties);
      if (Party(scores, pattern, order, members, Random(round, party)).make_best_swaps()) last_gain = round;
    });
  }
}

}  // namespace nmgen
