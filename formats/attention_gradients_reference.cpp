#include "formats/attention_reference.hpp"
#include "formats/attention_terms.hpp"
#include "formats/edge_groups.hpp"
#include "formats/parallel.hpp"

namespace nmgen {
namespace {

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
      if (!inputs_.bias.empty()) gradients_.bias.set(item, score_gradient.value, score_gradient.slack);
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

ExpectedGradients attention_gradients_reference(const HostGraph& graph, const AttentionInputs& inputs,
                                                std::span<const float> out, std::span<const float> out_gradient) {
  return Backward(graph, inputs, out, out_gradient).run();
}

}  // namespace nmgen
