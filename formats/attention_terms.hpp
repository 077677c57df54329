// What the references of both passes are made of.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "formats/attention_reference.hpp"
#include "formats/estimate.hpp"

namespace nmgen {

constexpr int64_t nodes_per_task = 64;

/// The values of one head: a node's, plus an edge's if there are any.
struct HeadVector {
  const float* node = nullptr;
  const float* edge = nullptr;

  double at(int i) const { return edge == nullptr ? node[i] : double{node[i]} + edge[i]; }
  double magnitude(int i) const { return std::abs(node[i]) + (edge == nullptr ? 0 : std::abs(edge[i])); }
};

/// The softmax of one row and head, before dropout.
struct Softmax {
  float top = 0;
  float reciprocal = 0;
  std::vector<Estimate> probabilities;
};

/// Σ weight · vector, over the edges of a node.
class WeightedSum {
 public:
  explicit WeightedSum(int head_dim) : sums_(head_dim) {}

  /// Starts a sum of that many terms.
  void restart(int64_t terms);
  void add(Estimate weight, HeadVector vector);

  /// `item` counts heads from the start of the tensor.
  void store(ExpectedTensor& tensor, int64_t item) const;

 private:
  std::vector<Estimate> sums_;
  double relative_slack_ = 0;
};

class AttentionTerms {
 public:
  /// Throws unless the sizes of the operands and the ends of the edges fit the graph.
  AttentionTerms(const HostGraph& graph, const AttentionInputs& inputs);

  /// Throws unless `operand` has head_dim values for each head of `count` nodes or edges.
  void check_features(std::string_view name, std::span<const float> operand, int64_t count) const;

  /// The place of a node's or an edge's head among all of them.
  int64_t item(int64_t index, int head) const { return index * inputs_.heads + head; }

  HeadVector vector(std::span<const float> operand, int64_t node, int head) const {
    return {&operand[item(node, head) * inputs_.head_dim]};
  }
  HeadVector key(int64_t edge, int head) const { return at_source(inputs_.k, inputs_.edge_key, edge, head); }
  HeadVector value(int64_t edge, int head) const { return at_source(inputs_.v, inputs_.edge_value, edge, head); }
  double dropout_factor(int64_t edge, int head) const {
    return inputs_.dropout_factors.empty() ? 1 : inputs_.dropout_factors[item(edge, head)];
  }

  Estimate dot(HeadVector left, HeadVector right) const;

  /// `edges` are all those of `row`. Reuses the memory of `result`.
  void softmax(int64_t row, int head, std::span<const int32_t> edges, Softmax& result) const;

 private:
  HeadVector at_source(std::span<const float> of_nodes, std::span<const float> of_edges, int64_t edge, int head) const {
    return {vector(of_nodes, graph_.sources[edge], head).node,
            of_edges.empty() ? nullptr : vector(of_edges, edge, head).node};
  }

  const HostGraph& graph_;
  const AttentionInputs& inputs_;
};

}  // namespace nmgen
