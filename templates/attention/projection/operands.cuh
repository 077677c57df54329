// How a lane reads the projection's operands, for a WarpProduct. Each head is padded to whole octets of features.
#pragma once

#include "attention/arguments.cuh"
#include "attention/leaky_relu.cuh"
#include "numbers/floats.cuh"
#include "ptx/thread.cuh"

namespace kernels {

/// `Count` values of a row of `Length`, with zeros past its end.
template <class T, int Count, int Length>
class Run {
  static constexpr int at_once = smaller<int>(Length & -Length, smaller<int>(Count, sizeof(Words4) / sizeof(T)));

 public:
  Run() = default;

  Run(const void* row, int first) {
#pragma unroll
    for (int i = 0; i < Count; i += at_once) {
      if (first + i < Length) loads_[i / at_once] = static_cast<const Packed<T, at_once>*>(row)[(first + i) / at_once];
    }
  }

  float operator[](int i) const { return loads_[i / at_once][i % at_once]; }

 private:
  Packed<T, at_once> loads_[Count / at_once] = {};
};

/// Eight features of one head. Those past the last octet read as zeros.
template <class Config>
struct Octet {
  static constexpr int per_head = ceil_div(Config::d, 8);
  static constexpr int count = Config::heads * per_head;

  int index;

  bool exists() const { return index < count; }
  int head() const { return index / per_head; }
  int first() const { return index % per_head * 8; }
  bool ends_head() const { return exists() && index % per_head == per_head - 1; }

  /// From [heads, d].
  template <class T, int Count = 8>
  Run<T, Count, Config::d> load(const void* row, int offset = 0) const {
    if (!exists()) return {};
    return {static_cast<const T*>(row) + head() * Config::d, first() + offset};
  }

  /// Of the projection's row for one of an edge's features.
  template <int Count = 8>
  Run<fp32, Count, Config::d> weights(const float* att, int feature, int offset = 0) const {
    if (feature >= Config::edge_dim) return {};
    return load<fp32, Count>(att + (1 + feature) * Config::heads * Config::d, offset);
  }
};

/// What an edge's score gives to the inputs of an octet's leaky ReLUs, short of the factor `att`.
struct InputGradients {
  LeakyGradient gradient = {0, 0};
  u32 positive = 0;

  float operator[](int i) const { return gradient.at((positive >> i & 1) != 0); }
};

/// The edge at a place in CSR's order. One that is past the last, or replaced, reads as zeros.
template <class Config>
struct PlacedEdge : EdgeEnds {
  using T = typename Config::Value;

  i64 place;

  static PlacedEdge at(const AttentionArguments& arguments, i64 place) {
    return {place < arguments.operands.loops.end() ? arguments.edge_ends[place] : EdgeEnds{-1, -1, -1}, place};
  }

  bool exists() const { return column >= 0; }

  template <int Count>
  Run<T, Count, Config::edge_dim> features(const AttentionOperands& operands, int first) const {
    if (!exists()) return {};
    return {operands.edge_key.of(id), first};
  }

  InputGradients input_gradients(const AttentionArguments& arguments, const Octet<Config>& octet) const {
    if (!exists() || !octet.exists()) return {};
    const float of_sum = arguments.edge_factors[place * Config::heads + octet.head()].of_sum;
    return {{of_sum, arguments.operands.negative_slope}, arguments.positive_inputs[place * octet.count + octet.index]};
  }
};

}  // namespace kernels
