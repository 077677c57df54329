#include "formats/attention_terms.hpp"

#include <algorithm>
#include <limits>

#include "formats/errors.hpp"

namespace nmgen {
namespace {

/// For a sum in fp32, relative to the sum of its terms' magnitudes. Roundings add up like a random walk.
double summation_slack(int64_t terms) { return 0x1p-24 * (16 + std::sqrt(terms)); }

void check_size(std::string_view name, std::span<const float> operand, int64_t count, int64_t length) {
  if (std::ssize(operand) != count * length) fail("{} has {} values, not {}x{}", name, operand.size(), count, length);
}

void check_ends(std::string_view name, std::span<const int32_t> ends, int64_t nodes) {
  const auto stray = std::ranges::find_if(ends, [&](int32_t node) { return node < 0 || node >= nodes; });
  if (stray != ends.end()) fail("edge {} has {} {}, but there are {}", stray - ends.begin(), name, *stray, nodes);
}

}  // namespace

void WeightedSum::restart(int64_t terms) {
  std::ranges::fill(sums_, Estimate{});
  relative_slack_ = summation_slack(terms);
}

void WeightedSum::add(Estimate weight, HeadVector vector) {
  const double slack = weight.slack + relative_slack_ * std::abs(weight.value);
  for (int i = 0; i < std::ssize(sums_); ++i) {
    sums_[i].value += weight.value * vector.at(i);
    sums_[i].slack += slack * vector.magnitude(i);
  }
}

void WeightedSum::store(ExpectedTensor& tensor, int64_t item) const {
  int64_t index = item * std::ssize(sums_);
  for (const Estimate& sum : sums_) tensor.set(index++, sum.value, sum.slack);
}

AttentionTerms::AttentionTerms(const HostGraph& graph, const AttentionInputs& inputs) : graph_(graph), inputs_(inputs) {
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

void AttentionTerms::check_features(std::string_view name, std::span<const float> operand, int64_t count) const {
  check_size(name, operand, count, int64_t{inputs_.heads} * inputs_.head_dim);
}

Estimate AttentionTerms::dot(HeadVector left, HeadVector right) const {
  double sum = 0;
  double magnitude = 0;
  for (int i = 0; i < inputs_.head_dim; ++i) {
    sum += left.at(i) * right.at(i);
    magnitude += left.magnitude(i) * right.magnitude(i);
  }
  return {sum, summation_slack(inputs_.head_dim) * magnitude};
}

void AttentionTerms::softmax(int64_t row, int head, std::span<const int32_t> edges, Softmax& result) const {
  constexpr double masked = -std::numeric_limits<double>::infinity();
  // Past this a score's error says nothing about its probability, and the slack only needs to stay finite.
  constexpr double widest_score_slack = 16;
  const double step_slack = summation_slack(0);

  std::vector<Estimate>& terms = result.probabilities;  // First scores, then their exponentials.
  terms.clear();
  double top = masked;
  for (const int32_t edge : edges) {
    const Estimate product = dot(vector(inputs_.q, row, head), key(edge, head));
    const double bias = inputs_.bias.empty() ? 0 : inputs_.bias[item(edge, head)];
    terms.push_back(
        {inputs_.scale * product.value + bias, std::abs(inputs_.scale) * product.slack + step_slack * std::abs(bias)});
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
  const double shared_slack = sum.slack / sum.value + summation_slack(std::ssize(edges));
  for (Estimate& term : terms) {
    term = {term.value / sum.value, (term.slack + (term.value + term.slack) * shared_slack) / sum.value};
  }
  result.top = static_cast<float>(top);
  result.reciprocal = static_cast<float>(1 / sum.value);
}

}  // namespace nmgen
