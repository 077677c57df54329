// Hopper adds a row's 16 products and the old sum at once. Each product is exact, and its exponent is the sum of its
// factors', not normalised. All terms are cut toward zero, 25 bits below the largest exponent, and added exactly. The
// total is cut toward zero to fp32. For fp8 there are 32 products, and both cuts leave 13 fraction bits.
#include "tests/emulator/tensor_core.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "formats/numbers/codecs.hpp"

namespace nmgen::emulator {
namespace {

// A zero takes no part in the choice of the exponent. An infinity or NaN wins it, whatever its other factor.
constexpr int zero_exponent = -400;
constexpr int special_exponent = 2000;
constexpr bool is_special(int exponent) { return exponent >= special_exponent + zero_exponent; }

constexpr int least_fp32_exponent = -126;
template <Factor Type>
constexpr int least_exponent = Type == Factor::fp16  ? -14
                               : Type == Factor::fp8 ? -6
                                                     : least_fp32_exponent;

constexpr float gpu_nan = std::bit_cast<float>(0x7fffffff);

template <Factor Type>
float value_at(const void* values, int index) {
  const auto* bytes = static_cast<const std::byte*>(values);
  if constexpr (Type == Factor::fp16) return load_float<Fp16>(bytes, index);
  if constexpr (Type == Factor::bf16) return load_float<Bf16>(bytes, index);
  if constexpr (Type == Factor::int8) return load<int8_t>(bytes, index);
  return load_float<Fp8>(bytes, index);
}

/// A subnormal number has the `least` exponent of its own type.
int exponent_of(float value, int least) {
  const u32 magnitude = std::bit_cast<u32>(value) & 0x7fffffff;
  const int exponent = std::max(static_cast<int>(magnitude >> 23) - 127, least);
  return magnitude == 0 ? zero_exponent : magnitude >= 0x7f800000 ? special_exponent : exponent;
}

double finite_part(float value, int exponent) { return is_special(exponent) ? 0.0F : value; }

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

/// A term is below 2^27 units.
double whole_units(double units) { return static_cast<int32_t>(units); }

float cut_to_float(double total, int fraction_bits) {
  if (std::abs(total) >= 0x1p128) return total > 0 ? INFINITY : -INFINITY;
  const auto nearest = static_cast<float>(total);
  const bool rounded_up = std::abs(static_cast<double>(nearest)) > std::abs(total);
  return std::bit_cast<float>((std::bit_cast<u32>(nearest) - (rounded_up ? 1 : 0)) & ~0U << (23 - fraction_bits));
}

/// One step of k, for all eight tokens.
struct Step {
  std::array<double, WeightTile::tokens> finite;
  std::array<int, WeightTile::tokens> exponent;
};

/// The four bits that place stored weights `2 * pair` and `2 * pair + 1` of a row.
u32 metadata_of(const WeightFragment* four_lanes, int value_bytes, int row, int pair) {
  if (value_bytes == 1) return four_lanes[pair / 8 * 2 + row / 8].metadata >> pair % 8 * 4 & 15;
  return four_lanes[2 * four_lanes->selector + pair / 4].metadata >> (row / 8 * 16 + pair % 4 * 4) & 15;
}

template <class Sum>
Sum& sum_at(const PerLane<void*>& sums, int first_sum, int row, int token) {
  return static_cast<Sum*>(sums[row % 8 * 4 + token / 2])[first_sum + row / 8 * 2 + token % 2];
}

}  // namespace

template <Factor Type>
void WeightTile::gather(const PerLane<WeightFragment>& fragments) {
  constexpr int per_word = 4 / size_of(Type);
  for (int row = 0; row < rows; ++row) {
    const WeightFragment* four_lanes = &fragments[row % 8 * 4];
    for (int i = 0; i < row_bytes / size_of(Type); ++i) {
      const int word = i / per_word;
      float value = value_at<Type>(&four_lanes[word % 4].values.at[word / 4 * 2 + row / 8], i % per_word);
      int step = i;
      if (sparse_) {
        const u32 positions = metadata_of(four_lanes, size_of(Type), row, i / 2);
        step = i / 2 * 4 + (positions >> 2 * (i % 2) & 3);
        if ((positions & 3) >= positions >> 2) value = gpu_nan;  // The manual leaves the result undefined.
      }
      terms_[row][i] = {value, exponent_of(value, least_exponent<Type>), step};
    }
  }
}

WeightTile::WeightTile(const PerLane<WeightFragment>& fragments)
    : sparse_(fragments[0].sparse), type_(fragments[0].type) {
  if (type_ == Factor::fp16) gather<Factor::fp16>(fragments);
  if (type_ == Factor::bf16) gather<Factor::bf16>(fragments);
  if (type_ == Factor::int8) gather<Factor::int8>(fragments);
  if (type_ == Factor::fp8) gather<Factor::fp8>(fragments);
}

/// Sums wrap. Where a float would be NaN, the sum is the least integer.
void WeightTile::multiply_integers(const Activations& x, const PerLane<void*>& sums, int first_sum) const {
  for (int row = 0; row < rows; ++row) {
    for (int token = 0; token < tokens; ++token) {
      float total = 0;  // Exact: it stays within 2^19.
      for (const Term& term : terms_of(row)) total += term.value * value_at<Factor::int8>(x[token].data(), term.step);
      u32& sum = sum_at<u32>(sums, first_sum, row, token);
      sum = std::isnan(total) ? 0x80000000 : sum + static_cast<int>(total);
    }
  }
}

template <Factor Type>
void WeightTile::multiply_floats(const Activations& x, const PerLane<void*>& sums, int first_sum) const {
  constexpr int fraction_bits = Type == Factor::fp8 ? 13 : 25;
  std::array<Step, 2 * row_bytes / size_of(Type)> steps;
  for (int step = 0; step < depth_bytes() / size_of(Type); ++step) {
    for (int token = 0; token < tokens; ++token) {
      const float value = value_at<Type>(x[token].data(), step);
      steps[step].exponent[token] = exponent_of(value, least_exponent<Type>);
      steps[step].finite[token] = finite_part(value, steps[step].exponent[token]);
    }
  }

  for (int row = 0; row < rows; ++row) {
    const auto sum = [&](int token) -> float& { return sum_at<float>(sums, first_sum, row, token); };

    std::array<int, tokens> largest;
    std::array<double, tokens> units;
    for (int token = 0; token < tokens; ++token) {
      largest[token] = exponent_of(sum(token), least_fp32_exponent);
      units[token] = finite_part(sum(token), largest[token]);
    }
    for (const Term& term : terms_of(row)) {
#pragma GCC unroll 1  // Or GCC unrolls it, and then fails to vectorise it.
      for (int token = 0; token < tokens; ++token) {
        largest[token] = std::max(largest[token], term.exponent + steps[term.step].exponent[token]);
      }
    }

    std::array<double, tokens> scale;
    for (int token = 0; token < tokens; ++token) {
      scale[token] = is_special(largest[token]) ? 0 : power_of_two(fraction_bits - largest[token]);
      units[token] = whole_units(units[token] * scale[token]);
    }
    for (const Term& term : terms_of(row)) {
      const double weight = finite_part(term.value, term.exponent);
#pragma GCC unroll 1
      for (int token = 0; token < tokens; ++token) {
        units[token] += whole_units(weight * steps[term.step].finite[token] * scale[token]);
      }
    }

    for (int token = 0; token < tokens; ++token) {
      if (is_special(largest[token])) {
        double total = sum(token);
        for (const Term& term : terms_of(row)) total += double{term.value} * value_at<Type>(x[token].data(), term.step);
        sum(token) = std::isnan(total) ? gpu_nan : static_cast<float>(total);
      } else {
        sum(token) =
            cut_to_float(units[token] * power_of_two(largest[token] - fraction_bits), std::min(fraction_bits, 23));
      }
    }
  }
}

void WeightTile::multiply(const Activations& x, const PerLane<void*>& sums, int first_sum) const {
  if (type_ == Factor::fp16) multiply_floats<Factor::fp16>(x, sums, first_sum);
  if (type_ == Factor::bf16) multiply_floats<Factor::bf16>(x, sums, first_sum);
  if (type_ == Factor::int8) multiply_integers(x, sums, first_sum);
  if (type_ == Factor::fp8) multiply_floats<Factor::fp8>(x, sums, first_sum);
}

}  // namespace nmgen::emulator
