#include "formats/attention_reference.hpp"

#include <algorithm>

#include "formats/attention_terms.hpp"
#include "formats/edge_groups.hpp"
#include "formats/parallel.hpp"
#include "formats/precision.hpp"

namespace nmgen {
namespace {

/// Tensor cores take exp(score - top) in the 16-bit dtype, where a small one is subnormal.
double rounding_slack(double probability, double reciprocal, DType dtype) {
  if (dtype == DType::fp32) return 0;
  const Precision precision = precision_of(dtype);
  return std::min(probability, std::max(precision.ulp * probability, precision.subnormal * reciprocal) / 2);
}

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

}  // namespace nmgen
