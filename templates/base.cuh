// What templates have in place of a standard library, which NVRTC lacks.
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

/// Names a type of code that only exists packed.
struct int4_code {};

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
using SumOf = typename Conditional<is_same<T, int8>, int, float>::Type;

/// Integers wrap, as the tensor cores' do: the sums of rows past the last may hold anything.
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

}  // namespace kernels
