// Small matrices for tests.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "formats/weight/packed_weight.hpp"
#include "formats/weight/packing.hpp"
#include "reference/random_weight.hpp"
#include "support/random.hpp"

inline std::vector<float> random_floats(int64_t count, uint64_t seed) {
  nmgen::Random random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = random.normal();
  return values;
}

/// Each row is 16 times the last, from bf16's smallest normal numbers on. The halves of one lie 2^100 apart.
inline std::vector<float> extreme_rows(int n, int k) {
  std::vector<float> values = random_floats(int64_t{n} * k, 1);
  for (int i = 0; i < n * k; ++i) {
    const int exponent = i / k * 4 - 126 + (i / k == n / 2 && i % k < k / 2 ? 100 : 0);
    values[i] = std::ldexp(std::clamp(values[i], -1.9F, 1.9F), exponent);
  }
  return values;
}

inline std::vector<int> indices_below(int64_t count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

template <class T>
T one_of(std::initializer_list<T> values, nmgen::Random& random) {
  return values.begin()[random.below(static_cast<int>(values.size()))];
}

/// How many times as long as usual the sweeps of kernels are.
inline int sweep_factor() {
  const char* text = std::getenv("NMGEN_SWEEP");
  return text != nullptr ? std::stoi(text) : 1;
}

inline std::vector<std::byte> copy_of(std::span<const std::byte> bytes) { return {bytes.begin(), bytes.end()}; }

/// A row-major matrix that fills its pattern.
inline std::vector<std::byte> random_matrix(const nmgen::WeightInfo& info, uint64_t seed = 1) {
  return nmgen::unpack_weight(nmgen::random_weight(info, seed));
}
