// What an edge brings to its row: the source's key and value, with whatever the edge adds to them.
#pragma once

#include "attention/csr/team.cuh"

namespace kernels {

template <class Config>
using RowWalk = EdgeWalk<Config, Config::bias || Config::edge_key || Config::edge_value || Config::dropout>;

template <class Config>
class Incoming {
  using Slice = typename Team<Config>::Slice;

 public:
  template <bool HasAddend>
  struct Operand {
    Slice of_node;
    Slice of_edge;

    float operator[](int i) const { return HasAddend ? of_node[i] + of_edge[i] : of_node[i]; }
  };

  /// It only starts the loads, so that a batch's are all in flight together.
  void load(const AttentionOperands& operands, const Team<Config>& team, const Edge& edge) {
    key.of_node = team.load(operands.k, edge.column);
    value.of_node = team.load(operands.v, edge.column);
    if constexpr (Config::edge_key) key.of_edge = team.load(operands.edge_key, edge.id);
    if constexpr (Config::edge_value) value.of_edge = team.load(operands.edge_value, edge.id);
    if (Config::bias && edge.exists())
      bias_ = static_cast<const typename Config::Bias*>(operands.bias)[team.place(edge.id)];
  }

  /// `query` is scaled already.
  float score(const typename Team<Config>::Floats& query, const Edge& edge) const {
    const float product = Team<Config>::dot(query, key);
    if (!edge.exists()) return no_score();
    return Config::bias ? product + ptx::to_float(bias_) : product;
  }

  Operand<Config::edge_key> key = {};
  Operand<Config::edge_value> value = {};

 private:
  typename Config::Bias bias_ = {};
};

/// What dropout multiplies each edge's probability by, for one head.
template <class Config>
class DropoutFactors {
 public:
  DropoutFactors(const Dropout& dropout, const Team<Config>& team)
      : dropout_(dropout), team_(team), seed_(Config::dropout ? *dropout.seed : 0) {}

  float operator[](const Edge& edge) const {
    return Config::dropout ? dropout_.factor(seed_, team_.place(edge.id)) : 1;
  }

 private:
  const Dropout& dropout_;
  const Team<Config>& team_;
  u64 seed_;
};

}  // namespace kernels
