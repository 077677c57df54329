// What an edge brings to its row: the source's key and value, with whatever the edge adds to them.
#pragma once

#include "attention/csr/team.cuh"
#include "attention/csr/walk.cuh"

namespace kernels {

template <class Config>
using RowWalk =
    EdgeWalk<Config, Config::bias || Config::edge_key || Config::edge_value || Config::dropout || Config::weights>;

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

  /// It only starts the loads, so that a batch's are all in flight together. The assembler would put off those of the
  /// values until keys had come, so they go first, and it cannot move a load across the warp's barrier.
  static void load_batch(const AttentionArguments& arguments, const Team<Config>& team, const Edge* edges,
                         Incoming* to) {
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) to[i].load_value(arguments.operands, team, edges[i]);
    if (!Config::frugal && Config::scoring == Scoring::dot) ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < Config::batch; ++i) to[i].load_key(arguments, team, edges[i]);
  }

  float plus_bias(float sum) const { return Config::bias ? sum + ptx::to_float(bias_) : sum; }

  Operand<Config::edge_key> key = {};
  Operand<Config::edge_value> value = {};

  // What projection.cuh gives in place of an edge_key.
  float projected_score = 0;
  typename Team<Config>::Bits is_positive;

 private:
  static int id_of(const Edge& edge) { return Config::self_loops && !edge.exists() ? -1 : edge.id; }

  void load_value(const AttentionOperands& operands, const Team<Config>& team, const Edge& edge) {
    if constexpr (Config::scoring == Scoring::dot) value.of_node = team.load(operands.v, edge.column);
    if constexpr (Config::edge_value) value.of_edge = team.load(operands.edge_value, id_of(edge));
  }

  void load_key(const AttentionArguments& arguments, const Team<Config>& team, const Edge& edge) {
    const AttentionOperands& operands = arguments.operands;
    key.of_node = team.load(operands.k, edge.column);
    if constexpr (Config::scoring != Scoring::dot) value.of_node = key.of_node;
    if constexpr (Config::edge_key) key.of_edge = team.load(operands.edge_key, id_of(edge));
    if (Config::edge_dim > 0 && edge.exists()) {
      projected_score = arguments.edge_scores[team.place(edge.place)];
      is_positive = team.load_bits(arguments.positive_inputs, edge.place);
    }
    if (Config::bias && edge.exists())
      bias_ = static_cast<const typename Config::Bias*>(operands.bias)[team.place(edge.id)];
  }

  typename Config::Bias bias_ = {};
};

/// An edge's weight times that weight's gradient, which is what a loss on the weights gives its score directly.
template <class Config>
float weighted_gradient(const AttentionOperands& operands, const Team<Config>& team, const Edge& edge) {
  if (!edge.exists()) return 0;
  return operands.weights[team.place(edge.id)] * operands.weights_gradient[team.place(edge.id)];
}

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
