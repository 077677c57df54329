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

/// Relative to each term of the projection's gradients, whose operands are split into one, two or three bf16 parts.
double slack_of_splitting(DType dtype) {
  return dtype == DType::bf16 ? 0x1p-8 : dtype == DType::fp16 ? 0x1p-15 : 0x1p-20;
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
  const double* projected = nullptr;  ///< In place of `edge`.

  double of_edge(int i) const { return projected != nullptr ? projected[i] : edge != nullptr ? edge[i] : 0; }
  double at(int i) const { return node[i] + of_edge(i); }
  double magnitude(int i) const { return std::abs(node[i]) + std::abs(of_edge(i)); }
};

/// GATv2's leaky ReLU of a query and a key.
struct Rectified {
  HeadVector query;
  HeadVector key;
  double negative_slope;

  /// The derivative leaps at zero, so the side is found from the key as a kernel has it, in fp32.
  double slope(int i) const { return query.at(i) + static_cast<float>(key.at(i)) > 0 ? 1 : negative_slope; }

  double at(int i) const { return slope(i) * (query.at(i) + key.at(i)); }
  double magnitude(int i) const {
    return std::max(1.0, std::abs(negative_slope)) * (query.magnitude(i) + key.magnitude(i));
  }
};

/// The derivative of att · rectified by the query, or by the key.
struct RectifiedSlopes {
  HeadVector att;
  Rectified rectified;

  double at(int i) const { return att.at(i) * rectified.slope(i); }
  double magnitude(int i) const { return std::abs(at(i)); }
};

Estimate sum_of(const Estimate& a, const Estimate& b) { return {a.value + b.value, a.slack + b.slack}; }

/// One that a kernel reads, and then adds to something.
Estimate addend(double value) { return {value, slack_of_sums(0) * std::abs(value)}; }

HostGraph with_self_loops(HostGraph graph) {
  for (int32_t node = 0; node < std::min(graph.rows, graph.columns); ++node) {
    graph.sources.push_back(node);
    graph.targets.push_back(node);
  }
  return graph;
}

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

  void add(Estimate weight, const auto& vector) {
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
  AttentionTerms(const HostGraph& given, const AttentionInputs& inputs)
      : graph_(inputs.self_loops ? with_self_loops(given) : given), given_edges_(given.edges()), inputs_(inputs) {
    const HostGraph& graph = graph_;
    if (inputs.heads < 1 || inputs.head_dim < 1) fail("there cannot be {} heads of {}", inputs.heads, inputs.head_dim);
    if (graph.targets.size() != graph.sources.size()) {
      fail("the graph has {} sources but {} targets", graph.sources.size(), graph.targets.size());
    }
    check_ends("target", graph.targets, graph.rows);
    check_ends("source", graph.sources, graph.columns);
    check_features("q", inputs.q, graph.rows);
    check_features("k", inputs.k, graph.columns);
    check_features("v", inputs.v, inputs.score == Score::dot ? graph.columns : 0);
    check_features("att", inputs.att, att_parts(inputs.score) + inputs.edge_dim);
    if (!inputs.edge_key.empty()) check_size("edge_key", inputs.edge_key, graph.edges(), edge_key_length());
    if (!inputs.edge_value.empty()) check_features("edge_value", inputs.edge_value, graph.edges());
    if (!inputs.bias.empty()) check_size("bias", inputs.bias, graph.edges(), inputs.heads);
    if (!inputs.dropout_factors.empty()) check_size("dropout", inputs.dropout_factors, graph.edges(), inputs.heads);
    if (inputs.edge_dim > 0) project();
  }

  int64_t width() const { return int64_t{inputs_.heads} * inputs_.head_dim; }
  int64_t edge_key_length() const { return inputs_.edge_dim > 0 ? inputs_.edge_dim : width(); }

  /// With any self-loops that are added.
  const HostGraph& graph() const { return graph_; }

  /// Throws unless `operand` has head_dim values for each head of `count` nodes or edges.
  void check_features(std::string_view name, std::span<const float> operand, int64_t count) const {
    check_size(name, operand, count, width());
  }

  /// The place of a node's or an edge's head among all of them.
  int64_t item(int64_t index, int head) const { return index * inputs_.heads + head; }

  HeadVector vector(std::span<const float> operand, int64_t node, int head) const {
    return {&operand[item(node, head) * inputs_.head_dim]};
  }
  HeadVector key(int64_t edge, int head) const {
    if (inputs_.edge_dim == 0) return at_source(inputs_.k, inputs_.edge_key, edge, head);
    return {vector(inputs_.k, graph_.sources[edge], head).node, nullptr,
            &projected_[item(edge, head) * inputs_.head_dim]};
  }
  HeadVector query(int64_t edge, int head) const { return vector(inputs_.q, graph_.targets[edge], head); }
  HeadVector value(int64_t edge, int head) const {
    return at_source(inputs_.score == Score::dot ? inputs_.v : inputs_.k, inputs_.edge_value, edge, head);
  }
  HeadVector att(int part, int head) const { return vector(inputs_.att, part, head); }
  Rectified rectified(int64_t edge, int head) const {
    return {query(edge, head), key(edge, head), inputs_.negative_slope};
  }
  double dropout_factor(int64_t edge, int head) const {
    return inputs_.dropout_factors.empty() ? 1 : inputs_.dropout_factors[item(edge, head)];
  }

  Estimate dot(HeadVector left, const auto& right, double slack_of_terms = 0) const {
    double sum = 0;
    double magnitude = 0;
    for (int i = 0; i < inputs_.head_dim; ++i) {
      sum += left.at(i) * right.at(i);
      magnitude += left.magnitude(i) * right.magnitude(i);
    }
    return {sum, (slack_of_sums(inputs_.head_dim) + slack_of_terms) * magnitude};
  }

  /// The part of a score that ends in the bias: all of it, but for GAT's leaky ReLU.
  Estimate sum(int64_t edge, int head) const {
    const Estimate bias = addend(inputs_.bias.empty() ? 0 : inputs_.bias[item(edge, head)]);
    if (inputs_.score == Score::dot)
      return sum_of(scaled(dot(query(edge, head), key(edge, head)), inputs_.scale), bias);
    if (inputs_.score == Score::gatv2) return sum_of(dot(att(0, head), rectified(edge, head)), bias);
    return sum_of(sum_of(dot(att(0, head), query(edge, head)), dot(att(1, head), key(edge, head))), bias);
  }

  /// The derivative of a score by its sum. Near zero, a kernel may find that on either side.
  Estimate slope(int64_t edge, int head) const {
    if (inputs_.score != Score::gat) return {1};
    const Estimate input = sum(edge, head);
    return {input.value > 0 ? 1 : inputs_.negative_slope,
            std::abs(input.value) < input.slack ? std::abs(1 - inputs_.negative_slope) : 0};
  }

  // Each adds to `to` what the gradient of an edge's sum gives to an operand.

  void add_query_gradient(WeightedSum& to, Estimate of_sum, int64_t edge, int head) const {
    if (inputs_.score == Score::dot) return to.add(scaled(of_sum, inputs_.scale), key(edge, head));
    if (inputs_.score == Score::gat) return to.add(of_sum, att(0, head));
    to.add(of_sum, RectifiedSlopes{att(0, head), rectified(edge, head)});
  }

  void add_key_gradient(WeightedSum& to, Estimate of_sum, int64_t edge, int head) const {
    if (inputs_.score == Score::dot) return to.add(scaled(of_sum, inputs_.scale), query(edge, head));
    if (inputs_.score == Score::gat) return to.add(of_sum, att(1, head));
    add_query_gradient(to, of_sum, edge, head);
  }

  void add_att_gradient(WeightedSum& to, int part, Estimate of_sum, int64_t edge, int head) const {
    if (inputs_.edge_dim > 0) of_sum.slack += slack_of_splitting(inputs_.dtype) * std::abs(of_sum.value);
    if (inputs_.edge_dim > 0 && part > 0)
      return add_key_gradient(to, scaled(of_sum, inputs_.edge_key[edge * inputs_.edge_dim + part - 1]), edge, head);
    if (inputs_.score == Score::gatv2) return to.add(of_sum, rectified(edge, head));
    to.add(of_sum, part == 0 ? query(edge, head) : key(edge, head));
  }

  /// `edges` are all those of a row. Reuses the memory of `result`.
  void softmax(int head, std::span<const int32_t> edges, Softmax& result) const {
    constexpr double masked = -std::numeric_limits<double>::infinity();
    // Past this a score's error says nothing about its probability, and the slack only needs to stay finite.
    constexpr double widest_score_slack = 16;
    const double step_slack = slack_of_sums(0);

    std::vector<Estimate>& terms = result.probabilities;  // First scores, then their exponentials.
    terms.clear();
    double top = masked;
    for (const int32_t edge : edges) {
      terms.push_back(is_replaced(edge) ? Estimate{masked} : score(edge, head));
      top = std::max(top, terms.back().value);
    }
    if (top == masked) {
      std::ranges::fill(terms, Estimate{});
      result.top = std::numeric_limits<float>::lowest();
      result.reciprocal = 0;
      return;
    }

    Estimate total{};
    for (Estimate& term : terms) {
      const double exponential = std::exp(term.value - top);
      const double score_slack = std::min(term.slack + step_slack * (top - term.value), widest_score_slack);
      term = {exponential, exponential * std::expm1(score_slack)};
      total = sum_of(total, term);
    }
    const double shared_slack = total.slack / total.value + slack_of_sums(std::ssize(edges));
    for (Estimate& term : terms) {
      term = {term.value / total.value, (term.slack + (term.value + term.slack) * shared_slack) / total.value};
    }
    result.top = static_cast<float>(top);
    result.reciprocal = static_cast<float>(1 / total.value);
  }

 private:
  void project() {
    projected_.resize(graph_.edges() * width());
    for (int64_t place = 0; place < std::ssize(inputs_.edge_key); ++place) {
      const int64_t edge = place / inputs_.edge_dim, part = 1 + place % inputs_.edge_dim;
      for (int64_t i = 0; i < width(); ++i)
        projected_[edge * width() + i] += double{inputs_.edge_key[place]} * inputs_.att[part * width() + i];
    }
  }

  bool is_replaced(int64_t edge) const {
    return inputs_.self_loops && edge < given_edges_ && graph_.sources[edge] == graph_.targets[edge];
  }

  Estimate score(int64_t edge, int head) const {
    const Estimate input = sum(edge, head);
    if (inputs_.score != Score::gat) return input;
    return {input.value * (input.value > 0 ? 1 : inputs_.negative_slope),
            input.slack * std::max(1.0F, std::abs(inputs_.negative_slope))};
  }

  HeadVector at_source(std::span<const float> of_nodes, std::span<const float> of_edges, int64_t edge, int head) const {
    return {vector(of_nodes, graph_.sources[edge], head).node,
            of_edges.empty() ? nullptr : vector(of_edges, edge, head).node};
  }

  HostGraph graph_;
  int64_t given_edges_;
  const AttentionInputs& inputs_;
  std::vector<double> projected_;  ///< [edges, heads, d]
};

/// What an edge and head multiplies its row's vectors by, on their way to its column.
struct EdgeWeights {
  Estimate of_sum;           ///< The gradient of its score's sum.
  Estimate of_out_gradient;  ///< The probability, after dropout.
};

class Backward {
 public:
  Backward(const HostGraph& graph, const AttentionInputs& inputs, std::span<const float> out,
           std::span<const float> out_gradient, const SoftmaxGradients& others)
      : terms_(graph, inputs),
        graph_(terms_.graph()),
        inputs_(inputs),
        out_(out),
        out_gradient_(out_gradient),
        others_(others) {
    terms_.check_features("out", out, graph.rows);
    terms_.check_features("the gradient of out", out_gradient, graph.rows);
    const auto shaped_like = [&](const std::vector<float>& operand, int64_t row_length) {
      return ExpectedTensor::zeros(inputs.dtype, std::ssize(operand) / row_length, row_length);
    };
    const int64_t features = terms_.width();
    gradients_ = {shaped_like(inputs.q, features),
                  shaped_like(inputs.k, features),
                  shaped_like(inputs.v, features),
                  shaped_like(inputs.bias, inputs.heads),
                  shaped_like(inputs.edge_key, terms_.edge_key_length()),
                  shaped_like(inputs.edge_value, features),
                  shaped_like(inputs.att, features)};
    gradients_.att.dtype = DType::fp32;
    gradients_.bias.dtype = inputs.bias_dtype();
    weights_.resize(graph_.edges() * inputs.heads);
  }

  ExpectedGradients run() && {
    for_each_head(graph_.targets, graph_.rows, &Backward::visit_row);
    for_each_head(graph_.sources, graph_.columns, &Backward::visit_column);
    parallel_runs(std::ssize(inputs_.att) / inputs_.head_dim, 1, [&](int64_t item, int64_t /*end*/) {
      visit_att(static_cast<int>(item / inputs_.heads), static_cast<int>(item % inputs_.heads));
    });
    parallel_runs(graph_.edges() * inputs_.edge_dim, nodes_per_task, [&](int64_t first, int64_t end) {
      for (int64_t place = first; place < end; ++place) visit_edge_feature(place);
    });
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

  /// What a loss on an edge's weight gives its score, before the softmax takes its share.
  Estimate weighted_gradient(int64_t edge, int head) const {
    const int64_t item = terms_.item(edge, head);
    return addend(others_.of_weights.empty() ? 0 : double{others_.weights[item]} * others_.of_weights[item]);
  }

  void visit_row(int64_t row, int head, std::span<const int32_t> edges, Scratch& scratch) {
    terms_.softmax(head, edges, scratch.softmax);
    const HeadVector out_gradient = terms_.vector(out_gradient_, row, head);
    Estimate delta = terms_.dot(out_gradient, terms_.vector(out_, row, head));
    for (const int32_t edge : edges) delta = sum_of(delta, weighted_gradient(edge, head));
    if (!others_.of_log_sum_exp.empty()) delta = sum_of(delta, addend(-others_.of_log_sum_exp[terms_.item(row, head)]));

    scratch.sum.restart(std::ssize(edges));
    for (size_t i = 0; i < edges.size(); ++i) {
      const int64_t item = terms_.item(edges[i], head);
      const double factor = terms_.dropout_factor(edges[i], head);
      const Estimate probability = scratch.softmax.probabilities[i];
      const Estimate probability_gradient = scaled(terms_.dot(out_gradient, terms_.value(edges[i], head)), factor);
      // The two may cancel, but their slacks do not.
      const Estimate through_softmax = probability * sum_of(probability_gradient, scaled(delta, -1));
      const Estimate of_sum = sum_of(through_softmax, weighted_gradient(edges[i], head)) * terms_.slope(edges[i], head);
      if (!inputs_.bias.empty()) gradients_.bias.set(item, of_sum.value, of_sum.slack + underflow_slack);
      weights_[item] = {of_sum, scaled(probability, factor)};
      terms_.add_query_gradient(scratch.sum, of_sum, edges[i], head);
    }
    scratch.sum.store(gradients_.q, terms_.item(row, head));
  }

  void visit_column(int64_t column, int head, std::span<const int32_t> edges, Scratch& scratch) {
    const auto as_key = [&](int32_t edge) {
      terms_.add_key_gradient(scratch.sum, weights_[terms_.item(edge, head)].of_sum, edge, head);
    };
    const auto as_value = [&](int32_t edge) {
      scratch.sum.add(weights_[terms_.item(edge, head)].of_out_gradient,
                      terms_.vector(out_gradient_, graph_.targets[edge], head));
    };
    const auto sum_into = [&](ExpectedTensor& tensor, int64_t index, std::span<const int32_t> summed, auto... adds) {
      if (tensor.values.empty()) return;
      scratch.sum.restart(std::ssize(summed));
      for (const int32_t edge : summed) (adds(edge), ...);
      scratch.sum.store(tensor, terms_.item(index, head));
    };
    if (inputs_.score == Score::dot) {
      sum_into(gradients_.k, column, edges, as_key);
      sum_into(gradients_.v, column, edges, as_value);
    } else {
      sum_into(gradients_.k, column, edges, as_key, as_value);
    }
    for (const int32_t& edge : edges) {
      if (inputs_.edge_dim == 0) sum_into(gradients_.edge_key, edge, {&edge, 1}, as_key);
      sum_into(gradients_.edge_value, edge, {&edge, 1}, as_value);
    }
  }

  void visit_att(int part, int head) {
    WeightedSum sum(inputs_.head_dim);
    sum.restart(graph_.edges());
    for (int64_t edge = 0; edge < graph_.edges(); ++edge)
      terms_.add_att_gradient(sum, part, weights_[terms_.item(edge, head)].of_sum, edge, head);
    sum.store(gradients_.att, terms_.item(part, head));
  }

  void visit_edge_feature(int64_t place) {
    const int64_t edge = place / inputs_.edge_dim;
    Estimate sum;
    for (int head = 0; head < inputs_.heads; ++head) {
      const HeadVector projection = terms_.att(static_cast<int>(1 + place % inputs_.edge_dim), head);
      const RectifiedSlopes slopes{terms_.att(0, head), terms_.rectified(edge, head)};
      const Estimate slope = terms_.dot(projection, slopes, slack_of_splitting(inputs_.dtype));
      sum = sum_of(sum, weights_[terms_.item(edge, head)].of_sum * slope);
    }
    gradients_.edge_key.set(place, sum.value, sum.slack + underflow_slack);
  }

  AttentionTerms terms_;
  const HostGraph& graph_;
  const AttentionInputs& inputs_;
  std::span<const float> out_;
  std::span<const float> out_gradient_;
  const SoftmaxGradients& others_;
  std::vector<EdgeWeights> weights_;  ///< [edges, heads]
  ExpectedGradients gradients_;
};

}  // namespace

ExpectedAttention attention_reference(const HostGraph& graph, const AttentionInputs& inputs) {
  const AttentionTerms terms(graph, inputs);
  const EdgeGroups rows(terms.graph().targets, graph.rows);
  ExpectedAttention expected{
      ExpectedTensor::zeros(inputs.dtype, graph.rows, int64_t{inputs.heads} * inputs.head_dim),
      std::vector<float>(graph.rows * inputs.heads * 2),
      ExpectedTensor::zeros(DType::fp32, inputs.weights ? terms.graph().edges() : 0, inputs.heads)};
  parallel_runs(graph.rows, nodes_per_task, [&](int64_t first, int64_t end) {
    Softmax softmax;
    WeightedSum out(inputs.head_dim);
    for (int64_t row = first; row < end; ++row) {
      const std::span<const int32_t> edges = rows.of(row);
      for (int head = 0; head < inputs.heads; ++head) {
        terms.softmax(head, edges, softmax);
        out.restart(std::ssize(edges));
        for (size_t i = 0; i < edges.size(); ++i) {
          Estimate probability = softmax.probabilities[i];
          const double factor = terms.dropout_factor(edges[i], head);
          if (inputs.weights) {
            const Estimate weight = scaled(probability, inputs.weights_after_dropout ? factor : 1);
            expected.weights.set(terms.item(edges[i], head), weight.value, weight.slack + underflow_slack);
          }
          probability.slack += rounding_slack(probability.value, softmax.reciprocal, inputs.dtype);
          out.add(scaled(probability, factor), terms.value(edges[i], head));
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
                                                std::span<const float> out, std::span<const float> out_gradient,
                                                const SoftmaxGradients& others) {
  return Backward(graph, inputs, out, out_gradient, others).run();
}

}  // namespace nmgen
