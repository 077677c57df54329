#include "reference/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// A term below fp32's normal range may be flushed to zero, and only then be multiplied by large operands.
constexpr double underflow_slack = 0x1p-80;

/// Tensor cores take exp(score - top) in the 16-bit dtype, where a small one is subnormal.
double rounding_slack(double probability, double reciprocal, DType dtype) {
  if (dtype == DType::fp32) return 0;
  const Precision precision = precision_of(dtype);
  return std::min(probability, std::max(precision.ulp * probability, precision.subnormal * reciprocal) / 2);
}

/// For a sum in fp32, relative to the sum of its terms' magnitudes. Roundings add up like a random walk.
double slack_of_sums(int64_t terms) { return 0x1p-24 * (16 + std::sqrt(terms)); }

void check_size(std::string_view name, std::span<const float> operand, int64_t count, int64_t length) {
  if (std::ssize(operand) != count * length) fail("{} has {} values, not {}x{}", name, operand.size(), count, length);
}

void check_ends(std::string_view name, std::span<const int32_t> ends, int64_t nodes) {
  const auto stray = std::ranges::find_if(ends, [&](int32_t node) { return node < 0 || node >= nodes; });
  if (stray != ends.end()) fail("edge {} has {} {}, but there are {}", stray - ends.begin(), name, *stray, nodes);
}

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
  void restart(int64_t terms) {
    std::ranges::fill(sums_, Estimate{});
    relative_slack_ = slack_of_sums(terms);
  }

  void add(Estimate weight, HeadVector vector) {
    const double slack = weight.slack + relative_slack_ * std::abs(weight.value);
    for (int i = 0; i < std::ssize(sums_); ++i) {
      sums_[i].value += weight.value * vector.at(i);
      sums_[i].slack += slack * vector.magnitude(i);
    }
  }

  /// `item` counts heads from the start of the tensor.
  void store(ExpectedTensor& tensor, int64_t item) const {
    int64_t index = item * std::ssize(sums_);
    for (const Estimate& sum : sums_) tensor.set(index++, sum.value, sum.slack + underflow_slack);
  }

 private:
  std::vector<Estimate> sums_;
  double relative_slack_ = 0;
};

class AttentionTerms {
 public:
  /// Throws unless the sizes of the operands and the ends of the edges fit the graph.
  AttentionTerms(const HostGraph& graph, const AttentionInputs& inputs) : graph_(graph), inputs_(inputs) {
    if (inputs.heads < 1 || inputs.head_dim < 1) fail("there cannot be {} heads of {}", inputs.heads, inputs.head_dim);
    if (graph.targets.size() != graph.sources.size()) {
      fail("the graph has {} sources but {} targets", graph.sources.size(), graph.targets.size());
    }
    check_ends("target", graph.targets, graph.rows);
    check_ends("source", graph.sources, graph.columns);
    check_features("q", inputs.q, graph.rows);
    check_features("k", inputs.k, graph.columns);
    check_features("v", inputs.v, graph.columns);
    if (!inputs.edge_key.empty()) check_features("edge_key", inputs.edge_key, graph.edges());
    if (!inputs.edge_value.empty()) check_features("edge_value", inputs.edge_value, graph.edges());
    if (!inputs.bias.empty()) check_size("bias", inputs.bias, graph.edges(), inputs.heads);
    if (!inputs.dropout_factors.empty()) check_size("dropout", inputs.dropout_factors, graph.edges(), inputs.heads);
  }

  /// Throws unless `operand` has head_dim values for each head of `count` nodes or edges.
  void check_features(std::string_view name, std::span<const float> operand, int64_t count) const {
    check_size(name, operand, count, int64_t{inputs_.heads} * inputs_.head_dim);
  }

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

  Estimate dot(HeadVector left, HeadVector right) const {
    double sum = 0;
    double magnitude = 0;
    for (int i = 0; i < inputs_.head_dim; ++i) {
      sum += left.at(i) * right.at(i);
      magnitude += left.magnitude(i) * right.magnitude(i);
    }
    return {sum, slack_of_sums(inputs_.head_dim) * magnitude};
  }

  /// `edges` are all those of `row`. Reuses the memory of `result`.
  void softmax(int64_t row, int head, std::span<const int32_t> edges, Softmax& result) const {
    constexpr double masked = -std::numeric_limits<double>::infinity();
    // Past this a score's error says nothing about its probability, and the slack only needs to stay finite.
    constexpr double widest_score_slack = 16;
    const double step_slack = slack_of_sums(0);

    std::vector<Estimate>& terms = result.probabilities;  // First scores, then their exponentials.
    terms.clear();
    double top = masked;
    for (const int32_t edge : edges) {
      const Estimate product = dot(vector(inputs_.q, row, head), key(edge, head));
      const double bias = inputs_.bias.empty() ? 0 : inputs_.bias[item(edge, head)];
      terms.push_back({inputs_.scale * product.value + bias,
                       std::abs(inputs_.scale) * product.slack + step_slack * std::abs(bias)});
      top = std::max(top, terms.back().value);
    }
    if (top == masked) {
      std::ranges::fill(terms, Estimate{});
      result.top = std::numeric_limits<float>::lowest();
      result.reciprocal = 0;
      return;
    }

    Estimate sum{};
    for (Estimate& term : terms) {
      const double exponential = std::exp(term.value - top);
      const double score_slack = std::min(term.slack + step_slack * (top - term.value), widest_score_slack);
      term = {exponential, exponential * std::expm1(score_slack)};
      sum.value += term.value;
      sum.slack += term.slack;
    }
    const double shared_slack = sum.slack / sum.value + slack_of_sums(std::ssize(edges));
    for (Estimate& term : terms) {
      term = {term.value / sum.value, (term.slack + (term.value + term.slack) * shared_slack) / sum.value};
    }
    result.top = static_cast<float>(top);
    result.reciprocal = static_cast<float>(1 / sum.value);
  }

 private:
  HeadVector at_source(std::span<const float> of_nodes, std::span<const float> of_edges, int64_t edge, int head) const {
    return {vector(of_nodes, graph_.sources[edge], head).node,
            of_edges.empty() ? nullptr : vector(of_edges, edge, head).node};
  }

  const HostGraph& graph_;
  const AttentionInputs& inputs_;
};

/// What an edge and head multiplies its row's vectors by, on their way to its column.
struct EdgeWeights {
  Estimate of_query;         ///< The gradient of q · k.
  Estimate of_out_gradient;  ///< The probability, after dropout.
};

class Backward {
 public:
  Backward(const HostGraph& graph, const AttentionInputs& inputs, std::span<const float> out,
           std::span<const float> out_gradient)
      : graph_(graph), inputs_(inputs), terms_(graph, inputs), out_(out), out_gradient_(out_gradient) {
    terms_.check_features("out", out, graph.rows);
    terms_.check_features("the gradient of out", out_gradient, graph.rows);
    const auto shaped_like = [&](const std::vector<float>& operand, int64_t row_length) {
      return ExpectedTensor::zeros(inputs.dtype, std::ssize(operand) / row_length, row_length);
    };
    const int64_t features = int64_t{inputs.heads} * inputs.head_dim;
    gradients_ = {shaped_like(inputs.q, features),        shaped_like(inputs.k, features),
                  shaped_like(inputs.v, features),        shaped_like(inputs.bias, inputs.heads),
                  shaped_like(inputs.edge_key, features), shaped_like(inputs.edge_value, features)};
    gradients_.bias.dtype = inputs.bias_dtype();
    weights_.resize(graph.edges() * inputs.heads);
  }

  ExpectedGradients run() && {
    for_each_head(graph_.targets, graph_.rows, &Backward::visit_row);
    for_each_head(graph_.sources, graph_.columns, &Backward::visit_column);
    return std::move(gradients_);
  }

 private:
  struct Scratch {
    WeightedSum sum;
    Softmax softmax;
  };
  using Visit = void (Backward::*)(int64_t node, int head, std::span<const int32_t> edges, Scratch&);

  void for_each_head(std::span<const int32_t> ends, int64_t nodes, Visit visit) {
    const EdgeGroups groups(ends, nodes);
    parallel_runs(nodes, nodes_per_task, [&](int64_t first, int64_t end) {
      Scratch scratch{WeightedSum(inputs_.head_dim)};
      for (int64_t node = first; node < end; ++node) {
        for (int head = 0; head < inputs_.heads; ++head) (this->*visit)(node, head, groups.of(node), scratch);
      }
    });
  }

  void visit_row(int64_t row, int head, std::span<const int32_t> edges, Scratch& scratch) {
    terms_.softmax(row, head, edges, scratch.softmax);
    const HeadVector out_gradient = terms_.vector(out_gradient_, row, head);
    const Estimate delta = terms_.dot(out_gradient, terms_.vector(out_, row, head));
    scratch.sum.restart(std::ssize(edges));
    for (size_t i = 0; i < edges.size(); ++i) {
      const int64_t item = terms_.item(edges[i], head);
      const double factor = terms_.dropout_factor(edges[i], head);
      const Estimate probability = scratch.softmax.probabilities[i];
      const Estimate probability_gradient = scaled(terms_.dot(out_gradient, terms_.value(edges[i], head)), factor);
      // The two may cancel, but their slacks do not.
      const Estimate score_gradient =
          probability * Estimate{probability_gradient.value - delta.value, probability_gradient.slack + delta.slack};
      if (!inputs_.bias.empty())
        gradients_.bias.set(item, score_gradient.value, score_gradient.slack + underflow_slack);
      weights_[item] = {scaled(score_gradient, inputs_.scale), scaled(probability, factor)};
      scratch.sum.add(weights_[item].of_query, terms_.key(edges[i], head));
    }
    scratch.sum.store(gradients_.q, terms_.item(row, head));
  }

  void visit_column(int64_t column, int head, std::span<const int32_t> edges, Scratch& scratch) {
    const auto gather = [&](Estimate EdgeWeights::*weight, std::span<const float> of_rows, ExpectedTensor& of_columns,
                            ExpectedTensor& of_edges) {
      const auto sum_into = [&](ExpectedTensor& tensor, int64_t index, std::span<const int32_t> summed) {
        scratch.sum.restart(std::ssize(summed));
        for (const int32_t edge : summed) {
          scratch.sum.add(weights_[terms_.item(edge, head)].*weight,
                          terms_.vector(of_rows, graph_.targets[edge], head));
        }
        scratch.sum.store(tensor, terms_.item(index, head));
      };
      sum_into(of_columns, column, edges);
      if (of_edges.values.empty()) return;
      for (const int32_t& edge : edges) sum_into(of_edges, edge, {&edge, 1});
    };
    gather(&EdgeWeights::of_query, inputs_.q, gradients_.k, gradients_.edge_key);
    gather(&EdgeWeights::of_out_gradient, out_gradient_, gradients_.v, gradients_.edge_value);
  }

  const HostGraph& graph_;
  const AttentionInputs& inputs_;
  AttentionTerms terms_;
  std::span<const float> out_;
  std::span<const float> out_gradient_;
  std::vector<EdgeWeights> weights_;  ///< [edges, heads]
  ExpectedGradients gradients_;
};

}  // namespace

ExpectedAttention attention_reference(const HostGraph& graph, const AttentionInputs& inputs) {
  const AttentionTerms terms(graph, inputs);
  const EdgeGroups rows(graph.targets, graph.rows);
  ExpectedAttention expected{ExpectedTensor::zeros(inputs.dtype, graph.rows, int64_t{inputs.heads} * inputs.head_dim),
                             std::vector<float>(graph.rows * inputs.heads * 2)};
  parallel_runs(graph.rows, nodes_per_task, [&](int64_t first, int64_t end) {
    Softmax softmax;
    WeightedSum out(inputs.head_dim);
    for (int64_t row = first; row < end; ++row) {
      const std::span<const int32_t> edges = rows.of(row);
      for (int head = 0; head < inputs.heads; ++head) {
        terms.softmax(row, head, edges, softmax);
        out.restart(std::ssize(edges));
        for (size_t i = 0; i < edges.size(); ++i) {
          Estimate probability = softmax.probabilities[i];
          probability.slack += rounding_slack(probability.value, softmax.reciprocal, inputs.dtype);
          out.add(scaled(probability, terms.dropout_factor(edges[i], head)), terms.value(edges[i], head));
        }
        const int64_t item = terms.item(row, head);
        out.store(expected.out, item);
        expected.statistics[2 * item] = softmax.top;
        expected.statistics[2 * item + 1] = softmax.reciprocal;
      }
    }
  });
  return expected;
}

ExpectedGradients attention_gradients_reference(const HostGraph& graph, const AttentionInputs& inputs,
                                                std::span<const float> out, std::span<const float> out_gradient) {
  return Backward(graph, inputs, out, out_gradient).run();
}

}  // namespace nmgen
