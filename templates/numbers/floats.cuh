// The three types of x and y, treated alike.
#pragma once

#include "ptx/numbers.cuh"

namespace kernels {

template <class T>
constexpr int values_per_word = 4 / sizeof(T);

/// Value `index` of those packed in a word.
template <class T>
float value_in_word(u32 word, int index) {
  if constexpr (is_same<T, fp32>) {
    return ptx::as_float(word);
  } else if constexpr (is_same<T, bf16>) {
    return ptx::as_float(index == 0 ? word << 16 : word & 0xffff0000);
  } else {
    return ptx::to_float(fp16{static_cast<u16>(word >> 16 * index)});
  }
}

template <class T>
requires is_same<T, fp32> || is_same<T, fp16> || is_same<T, bf16>
struct Number<T> {
  static float in_word(u32 word, int index) { return value_in_word<T>(word, index); }
};

template <class T>
u32 bits_of(T value) {
  if constexpr (is_same<T, fp32>) {
    return ptx::as_bits(value);
  } else {
    return value.bits;
  }
}

template <class T>
T round_to(float value) {
  if constexpr (is_same<T, fp32>) {
    return value;
  } else {
    return {static_cast<u16>(ptx::round_to_pair<T>(value, 0))};
  }
}

/// `to` must be aligned to the pair.
template <class T>
void store_pair(T* to, float low, float high) {
  if constexpr (is_same<T, fp32>) {
    *reinterpret_cast<Vector<float, 2>*>(to) = {low, high};
  } else {
    *reinterpret_cast<u32*>(to) = ptx::round_to_pair<T>(low, high);
  }
}

/// Two fp32 numbers as sums of pairs of bf16, the largest first. Two parts keep 16 bits of each, and three keep all.
///
/// Only the last part can be infinite. So the largest numbers do not overflow, and an infinity meets just one part of
/// the other operand, which has the sign of the whole.
template <int Parts>
Words4 split_pair(float first, float second) {
  Words4 parts = {};
#pragma unroll
  for (int i = 0; i < Parts - 1; ++i) {
    parts.at[i] = ptx::round_to_finite_bf16_pair(first, second);
    first -= value_in_word<bf16>(parts.at[i], 0);
    second -= value_in_word<bf16>(parts.at[i], 1);
  }
  parts.at[Parts - 1] = ptx::round_to_pair<bf16>(first, second);
  return parts;
}

/// Adjacent values as one load brings them, or one store takes them.
template <class T, int Count>
struct Packed {
  using Word = typename Conditional<Count * sizeof(T) == 2, u16, u32>::Type;
  Vector<Word, Count * sizeof(T) / sizeof(Word)> words;

  static Packed rounded(const float* values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Count; i += values_per_word<T>) {
      if constexpr (is_same<T, fp32>) {
        packed.words.at[i] = ptx::as_bits(values[i]);
      } else {
        packed.words.at[i / 2] = static_cast<Word>(ptx::round_to_pair<T>(values[i], Count > 1 ? values[i + 1] : 0));
      }
    }
    return packed;
  }

  float operator[](int index) const {
    return value_in_word<T>(words.at[index / values_per_word<T>], index % values_per_word<T>);
  }
};

}  // namespace kernels
