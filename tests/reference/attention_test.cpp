// The float64 attention, and what its bounds let through.
#include "reference/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "formats/graph/host_graph.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"

using namespace nmgen;

namespace {

using Floats = std::vector<float>;
constexpr float infinity = std::numeric_limits<float>::infinity();

Floats rounded(const Floats& values, DType dtype) { return to_floats(from_floats(values, dtype), dtype); }

void check_values(const ExpectedTensor& tensor, const std::vector<double>& wanted) {
  CHECK_THAT(tensor.values, Catch::Matchers::Approx(wanted).margin(1e-6));
}

/// Shuffled, with repeated edges.
HostGraph random_graph(int rows, int columns, int degree, uint64_t seed) {
  Random random(seed);
  HostGraph graph{rows, columns};
  for (int edge = 0; edge < rows * degree; ++edge) {
    graph.targets.push_back(edge % rows);
    graph.sources.push_back(random.below(columns));
  }
  return graph;
}

/// Two heads. With `extras`, every optional operand too.
AttentionInputs random_inputs(const HostGraph& graph, int head_dim, DType dtype, bool extras, uint64_t seed) {
  AttentionInputs inputs{2, head_dim, dtype, 1 / std::sqrt(static_cast<float>(head_dim))};
  const auto draw = [&](int64_t count) { return rounded(random_floats(count * inputs.heads, ++seed), dtype); };
  inputs.q = draw(graph.rows * head_dim);
  inputs.k = draw(graph.columns * head_dim);
  inputs.v = draw(graph.columns * head_dim);
  if (!extras) return inputs;
  inputs.bias = draw(graph.edges());
  inputs.edge_key = draw(graph.edges() * head_dim);
  inputs.edge_value = draw(graph.edges() * head_dim);
  for (const float chance : draw(graph.edges())) inputs.dropout_factors.push_back(chance < -1 ? 0 : 1.25F);
  return inputs;
}

struct Results {
  Floats out;
  Floats q;
  Floats k;
  Floats v;
  Floats bias;
};

/// Both passes with a kernel's roundings. Edge e counts `times[e]` times.
Results run_in_fp32(const HostGraph& graph, const AttentionInputs& inputs, const Floats& out_gradient,
                    const Floats& times) {
  const int d = inputs.head_dim;
  Results results{Floats(inputs.q.size()), Floats(inputs.q.size()), Floats(inputs.k.size()), Floats(inputs.v.size()),
                  Floats(inputs.bias.size())};
  const auto optional = [](const Floats& values, int index, float absent) {
    return values.empty() ? absent : values[index];
  };
  const EdgeGroups rows(graph.targets, graph.rows);
  for (int item = 0; item < graph.rows * inputs.heads; ++item) {
    const std::span<const int32_t> edges = rows.of(item / inputs.heads);
    const auto of = [&](int index) { return index * inputs.heads + item % inputs.heads; };
    const auto key = [&](int edge, int i) {
      return inputs.k[of(graph.sources[edge]) * d + i] + optional(inputs.edge_key, of(edge) * d + i, 0);
    };
    const auto value = [&](int edge, int i) {
      return inputs.v[of(graph.sources[edge]) * d + i] + optional(inputs.edge_value, of(edge) * d + i, 0);
    };
    const auto score = [&](int edge) {
      float product = 0;
      for (int i = 0; i < d; ++i) product += inputs.q[item * d + i] * key(edge, i);
      return product * inputs.scale + optional(inputs.bias, of(edge), 0);
    };
    float top = -infinity;
    for (const int edge : edges) top = std::max(top, score(edge));
    float sum = 0;
    Floats out(d);
    Floats exponentials;
    for (const int edge : edges) {
      exponentials.push_back(times[edge] * std::exp2((score(edge) - top) * std::numbers::log2e_v<float>));
      sum += exponentials.back();
      const float weight =
          rounded({exponentials.back() * optional(inputs.dropout_factors, of(edge), 1)}, inputs.dtype)[0];
      for (int i = 0; i < d; ++i) out[i] += weight * value(edge, i);
    }
    for (float& element : out) element /= sum;
    out = rounded(out, inputs.dtype);
    std::ranges::copy(out, &results.out[item * d]);

    float delta = 0;
    for (int i = d - 1; i >= 0; --i) delta += out_gradient[item * d + i] * out[i];
    for (size_t place = 0; place < edges.size(); ++place) {
      const int edge = edges[place];
      const float probability = exponentials[place] / sum;
      const float factor = optional(inputs.dropout_factors, of(edge), 1);
      float probability_gradient = 0;
      for (int i = 0; i < d; ++i) probability_gradient += out_gradient[item * d + i] * value(edge, i);
      const float score_gradient = probability * (probability_gradient * factor - delta);
      if (!inputs.bias.empty()) results.bias[of(edge)] = score_gradient;
      for (int i = 0; i < d; ++i) {
        results.q[item * d + i] += score_gradient * inputs.scale * key(edge, i);
        results.k[of(graph.sources[edge]) * d + i] += score_gradient * inputs.scale * inputs.q[item * d + i];
        results.v[of(graph.sources[edge]) * d + i] += probability * factor * out_gradient[item * d + i];
      }
    }
  }
  return results;
}

/// For out, dq, dk, dv and dbias, from a kernel that counts its first edge `first_edge_times` times.
std::array<std::string, 5> faults_of(const HostGraph& graph, const AttentionInputs& inputs, float first_edge_times) {
  Floats times(graph.edges(), 1);
  times[0] = first_edge_times;
  const Floats out_gradient = rounded(random_floats(std::ssize(inputs.q), 99), inputs.dtype);
  const Results got = run_in_fp32(graph, inputs, out_gradient, times);
  const ExpectedGradients wanted = attention_gradients_reference(graph, inputs, got.out, out_gradient);
  const auto fault = [&](const ExpectedTensor& expected, std::string_view name, const Floats& values) {
    return expected.compare(name, from_floats(values, inputs.dtype)).fault;
  };
  return {fault(attention_reference(graph, inputs).out, "out", got.out), fault(wanted.q, "dq", got.q),
          fault(wanted.k, "dk", got.k), fault(wanted.v, "dv", got.v), fault(wanted.bias, "dbias", got.bias)};
}

}  // namespace

TEST_CASE("attention weighs values by the softmax of their scores, and counts a repeated edge each time") {
  const HostGraph graph{3, 2, {1, 0, 0, 1}, {2, 0, 2, 2}};
  AttentionInputs inputs{1, 2, DType::fp32, std::numbers::ln2_v<float>};
  inputs.q = {1, 1, 5, 5, 1, 0};
  inputs.k = {0, 3, 1, 7};
  inputs.v = {10, 0, 0, 5};
  const ExpectedAttention expected = attention_reference(graph, inputs);
  check_values(expected.out, {10, 0, 0, 0, 2, 4});  // The last row's weights are 2, 1 and 2.
  const float lowest = std::numeric_limits<float>::lowest();
  CHECK(expected.statistics == Floats{3 * inputs.scale, 1, lowest, 0, inputs.scale, 0.4F});

  inputs.dropout_factors = {0, 2, 2, 2};
  check_values(attention_reference(graph, inputs).out, {20, 0, 0, 0, 4, 4});
}

TEST_CASE("each head adds its own bias and edge features") {
  const HostGraph graph{1, 1, {0, 0}, {0, 0}};
  AttentionInputs inputs{2, 1, DType::fp32, std::log(3.0F), {1, 1}, {0, 0}, {1, 2}};
  inputs.edge_key = {1, 0, 0, 0};
  inputs.bias = {0, 0, 0, std::log(4.0F)};
  inputs.edge_value = {4, 0, 0, 5};
  check_values(attention_reference(graph, inputs).out, {4, 6});
}

TEST_CASE("huge scores and masked edges leave values and bounds finite") {
  const HostGraph graph{2, 2, {0, 1, 0, 1, 0}, {0, 0, 0, 1, 1}};
  AttentionInputs inputs{1, 1, DType::fp32, 1, {100, 100}, {50, -50}, {3, 7}};
  inputs.bias = {0, std::numeric_limits<float>::lowest(), -infinity, -infinity, -infinity};
  const ExpectedAttention expected = attention_reference(graph, inputs);
  check_values(expected.out, {3, 0});
  CHECK(expected.statistics == Floats{5000, 1, std::numeric_limits<float>::lowest(), 0});
  const ExpectedGradients gradients = attention_gradients_reference(graph, inputs, Floats{3, 0}, Floats{2, 2});
  check_values(gradients.v, {2, 0});
  check_values(gradients.bias, {0, 0, 0, 0, 0});
  for (const ExpectedTensor* tensor : {&expected.out, &gradients.q, &gradients.k, &gradients.v, &gradients.bias}) {
    for (const float bound : tensor->bounds) CHECK(bound < 0.2);
  }
}

TEST_CASE("a gradient that underflows fp32 on the way may be zero") {
  const AttentionInputs inputs{1, 1, DType::fp32, 1, {80}, {0, -1}, {0, 1e-5F}};
  const ExpectedTensor dq = attention_gradients_reference({1, 2, {0, 1}, {0, 0}}, inputs, Floats{0}, Floats{1}).q;
  CHECK(dq.values[0] < 0);
  CHECK_THAT(dq.compare("dq", from_floats(Floats{0}, DType::fp32)).fault, no_fault());
}

TEST_CASE("the backward pass takes delta from the out that it is given") {
  const AttentionInputs inputs{1, 1, DType::fp32, 0.5, {2}, {3}, {4}};
  const ExpectedGradients gradients = attention_gradients_reference({1, 1, {0}, {0}}, inputs, Floats{3}, Floats{10});
  check_values(gradients.q, {15});
  check_values(gradients.k, {10});
  CHECK(gradients.bias.values.empty());
  CHECK(gradients.edge_key.values.empty());
  CHECK(gradients.edge_value.values.empty());
}

TEST_CASE("attention's gradients match finite differences") {
  HostGraph graph = random_graph(4, 3, 4, 1);
  graph.rows = graph.columns = 5;
  AttentionInputs inputs = random_inputs(graph, 3, DType::fp32, true, 1);
  inputs.score = GENERATE(Score::dot, Score::gat, Score::gatv2);
  inputs.weights = true;
  if (inputs.score != Score::dot) {
    inputs.v = inputs.edge_value = {};
    inputs.edge_dim = inputs.score == Score::gatv2 ? GENERATE(0, 2) : 0;
    if (inputs.edge_dim > 0) inputs.edge_key.resize(graph.edges() * inputs.edge_dim);
    inputs.att = random_floats(int64_t{att_parts(inputs.score) + inputs.edge_dim} * inputs.heads * inputs.head_dim, 96);
    inputs.self_loops = inputs.weights_after_dropout = true;
    graph.sources.resize(graph.edges() - graph.rows);  // The loops take these edges' operands.
    graph.targets.resize(graph.sources.size());
    graph.sources[0] = graph.targets[0];
  }
  const ExpectedAttention forward = attention_reference(graph, inputs);
  const Floats out_gradient = random_floats(std::ssize(inputs.q), 99);
  const SoftmaxGradients others{.weights = {forward.weights.values.begin(), forward.weights.values.end()},
                                .of_weights = random_floats(std::ssize(inputs.bias), 98)};
  const auto loss = [&] {
    const ExpectedAttention moved = attention_reference(graph, inputs);
    return std::inner_product(out_gradient.begin(), out_gradient.end(), moved.out.values.begin(), 0.0) +
           std::inner_product(others.of_weights.begin(), others.of_weights.end(), moved.weights.values.begin(), 0.0);
  };
  const Floats out(forward.out.values.begin(), forward.out.values.end());
  const ExpectedGradients gradients = attention_gradients_reference(graph, inputs, out, out_gradient, others);
  const auto check_slopes = [&](Floats& operand, const ExpectedTensor& gradient) {
    std::vector<double> slopes;
    for (float& element : operand) {
      const float middle = element;
      const double above = element = middle + 1e-4F;
      const double loss_above = loss();
      const double below = element = middle - 1e-4F;
      slopes.push_back((loss_above - loss()) / (above - below));
      element = middle;
    }
    check_values(gradient, slopes);
  };
  check_slopes(inputs.q, gradients.q);
  check_slopes(inputs.k, gradients.k);
  check_slopes(inputs.v, gradients.v);
  check_slopes(inputs.bias, gradients.bias);
  check_slopes(inputs.edge_key, gradients.edge_key);
  check_slopes(inputs.edge_value, gradients.edge_value);
  check_slopes(inputs.att, gradients.att);
}

TEST_CASE("GAT bends the whole score, and GATv2 each feature") {
  const HostGraph graph{1, 2, {0, 1}, {0, 0}};
  AttentionInputs inputs{.head_dim = 2, .q = {1, -1}, .k = {1, 0, -3, 4}, .negative_slope = 0.5, .weights = true};
  const auto score_difference = [&](Score score, const Floats& att) {
    inputs.score = score;
    inputs.att = att;
    const std::vector<double> weights = attention_reference(graph, inputs).weights.values;
    return std::log(weights[0] / weights[1]);
  };
  CHECK(std::abs(score_difference(Score::gat, {2, 1, 3, 1}) - (4 - 0.5 * -4)) < 1e-9);
  CHECK(std::abs(score_difference(Score::gatv2, {3, 2}) - ((6 - 1) - (-3 + 6))) < 1e-9);
}

TEST_CASE("the log-sum-exp gives each score its probability of a gradient") {
  const AttentionInputs inputs{.q = {0}, .k = {0, 0}, .v = {0, 0}, .bias = {0, std::log(3.0F)}};
  const SoftmaxGradients others{.of_log_sum_exp = {8}};
  check_values(attention_gradients_reference({1, 2, {0, 1}, {0, 0}}, inputs, Floats{0}, Floats{0}, others).bias,
               {2, 6});
}

TEST_CASE("a kernel's roundings pass, through cancellation, huge scores and tiny tensors") {
  const DType dtype = GENERATE(DType::fp32, DType::fp16, DType::bf16);
  const auto [rows, degree] = GENERATE(table<int, int>({{1, 2}, {2, 3}, {24, 1}, {12, 7}, {1, 200}}));
  const int head_dim = GENERATE(1, 3, 64);
  const bool extras = GENERATE(false, true);
  // Keys that share a large part give scores that are huge, and yet close to each other.
  const auto [scale, key_offset] = GENERATE(table<float, float>({{1, 0}, {6, 0}, {300, 0}, {1, 1000}}));
  CAPTURE(name_of(dtype), rows, degree, head_dim, extras, scale, key_offset);
  const HostGraph graph = random_graph(rows, 20, degree, 1);
  AttentionInputs inputs = random_inputs(graph, head_dim, dtype, extras, 1);
  inputs.scale *= scale;
  for (float& element : inputs.k) element += key_offset;
  inputs.k = rounded(inputs.k, dtype);
  for (const std::string& fault : faults_of(graph, inputs, 1)) CHECK_THAT(fault, no_fault());
}

TEST_CASE("one missing, doubled or wrong edge is caught in its own row") {
  const DType dtype = GENERATE(DType::fp32, DType::fp16, DType::bf16);
  CAPTURE(name_of(dtype));
  HostGraph graph = random_graph(10, 50, 30, 1);
  const AttentionInputs inputs = random_inputs(graph, 16, dtype, false, 1);
  for (const float times : {0, 2}) {
    const auto faults = faults_of(graph, inputs, times);
    CHECK_THAT(faults[0], contains("out: row 0, column"));
    CHECK_THAT(faults[1], contains("dq: row 0, column"));
    CHECK_THAT(faults[2], contains("dk: row"));
    CHECK_THAT(faults[3], contains("dv: row"));
  }
  const ExpectedTensor expected = attention_reference(graph, inputs).out;
  graph.sources[3] ^= 1;
  const Floats out = run_in_fp32(graph, inputs, inputs.q, Floats(graph.edges(), 1)).out;
  CHECK_THAT(expected.compare("out", from_floats(out, dtype)).fault, contains("out: row 3, column"));
}

TEST_CASE("the norm catches a small error in every element, and the bounds catch NaN") {
  const HostGraph graph = random_graph(200, 50, 4, 1);
  const ExpectedTensor expected = attention_reference(graph, random_inputs(graph, 16, DType::fp16, false, 1)).out;
  Floats out;
  for (const double value : expected.values) out.push_back(static_cast<float>(value * (1 + 6e-4)));
  CHECK_THAT(expected.compare("out", from_floats(out, DType::fp16)).fault, contains("out: the relative error is"));
  out[33] = std::numeric_limits<float>::quiet_NaN();
  CHECK_THAT(expected.compare("out", from_floats(out, DType::fp16)).fault, contains("row 1, column 1: got nan"));
  CHECK_THROWS_WITH(expected.compare("out", from_floats(out, DType::fp32)), contains("not 6400 values of fp16"));
}

TEST_CASE("the attention reference refuses operands that do not fit the graph") {
  const AttentionInputs inputs{1, 1, DType::fp32, 1, {1}, {1}, {1}};
  CHECK_THROWS_WITH(attention_reference({2, 1, {0}, {0}}, inputs), contains("q has 1 values, not 2x1"));
  CHECK_THROWS_WITH(attention_reference({1, 1, {1}, {0}}, inputs), contains("edge 0 has source 1"));
}
