// What templates have in place of a standard library and of CUDA's headers, which NVRTC lacks.
#pragma once

namespace kernels {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using fp32 = float;
struct fp16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

using int8 = signed char;

/// E4M3.
struct fp8 {
  u8 bits;
};

/// How a type of code is read. Each has a header in numbers/, which gives `in_word(word, index)`: one of the values
/// that are packed in 32 bits.
template <class Code>
struct Number;

/// Adjacent values that one instruction loads or stores.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T at[Count];
};

using Words4 = Vector<u32, 4>;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool Condition, class IfTrue, class IfFalse>
struct Conditional {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Conditional<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

/// What products of T are added in.
template <class T>
using AccumulatorOf = typename Conditional<is_same<T, int8>, int, float>::Type;

/// Integers wrap, as the tensor cores' do: the accumulators of rows past the last may hold anything.
constexpr int sum_of(int a, int b) { return static_cast<int>(static_cast<u32>(a) + static_cast<u32>(b)); }
constexpr float sum_of(float a, float b) { return a + b; }

constexpr int warp_size = 32;

template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T ceil_div(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

/// A matrix and the size of its boxes, as the device encodes them for TMA. It must stay a kernel argument.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// What the host passes to read_only.cuh.
struct ReadOnlyArguments {
  const Words4* data;
  i64 count;
  u32* sink;
};

}  // namespace kernels
