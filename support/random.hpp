#pragma once

#include <cstdint>
#include <span>

namespace nmgen {

/// SplitMix64. Unlike the standard distributions, it gives the same numbers with every library, and starts at no cost.
class Random {
 public:
  /// The streams of one seed are independent, so that threads can fill an array in any order.
  explicit Random(uint64_t seed, uint64_t stream = 0) : state_(mix(mix(seed + step) + stream)) {}

  uint64_t bits() { return mix(state_ += step); }

  /// From 0 to `limit` - 1.
  int below(int limit) { return static_cast<int>((bits() >> 32) * limit >> 32); }

  /// Roughly normal with variance 1, and never zero: the sum of four uniform numbers.
  float normal() {
    const uint64_t word = bits();
    const uint64_t pairs = (word & 0x0000ffff0000ffff) + (word >> 16 & 0x0000ffff0000ffff);
    const auto sum = static_cast<int32_t>(pairs + (pairs >> 32));
    return (static_cast<float>(sum) - 131069.5F) * (1 / 37837.2F);
  }

  void shuffle(std::span<int32_t> values) {
    for (int i = 1; i < std::ssize(values); ++i) std::swap(values[i], values[below(i + 1)]);
  }

 private:
  static constexpr uint64_t step = 0x9e3779b97f4a7c15;

  static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  }

  uint64_t state_;
};

}  // namespace nmgen
