#include "tuner/attention/workload.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>
#include <unistd.h>

#include "runtime/attention/attention_op.hpp"
#include "support/errors.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

constexpr float dropout_chance = 0.25F;
constexpr uint64_t dropout_seed = 7;

/// An edge list with a few huge ids asks for more than any machine has.
void require_host_memory(const HostGraph& graph, const AttentionOptions& options) {
  const int64_t edge_features = graph.edges() * ((options.edge_key ? 1 : 0) + (options.edge_value ? 1 : 0));
  const double width = static_cast<double>(options.heads) * options.head_dim;
  const double least =
      width * ((graph.rows + 2 * graph.columns + edge_features) * sizeof(float) + graph.rows * sizeof(double));
  const double present = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  if (least <= present) return;
  fail(
      "checking attention over {} rows, {} columns and {} edges takes over {:.0f} GB of host memory, and there are "
      "{:.0f}; "
      "number the nodes from 0 with no gaps, or use a smaller graph of the same kind",
      graph.rows, graph.columns, graph.edges(), least / 1e9, present / 1e9);
}

}  // namespace

std::unique_ptr<DeviceGraph> upload_graph(Dispatcher& dispatcher, const HostGraph& graph) {
  const auto sources = uploaded(dispatcher.device(), std::as_bytes(std::span(graph.sources)));
  const auto targets = uploaded(dispatcher.device(), std::as_bytes(std::span(graph.targets)));
  return std::make_unique<DeviceGraph>(
      dispatcher, EdgeList{graph.rows, graph.columns, graph.edges(), reinterpret_cast<const int32_t*>(sources.get()),
                           reinterpret_cast<const int32_t*>(targets.get())});
}

AttentionInputs random_attention_inputs(const HostGraph& graph, const AttentionOptions& options, float spread) {
  require_host_memory(graph, options);
  const int64_t width = int64_t{options.heads} * options.head_dim;
  const int64_t edges = graph.edges() + (options.self_loops ? std::min(graph.rows, graph.columns) : 0);
  const int64_t key_length = options.edge_dim > 0 ? options.edge_dim : width;
  const int64_t edge_heads = edges * options.heads;
  const bool is_dot = options.score == Score::dot;
  AttentionInputs inputs{.heads = options.heads,
                         .head_dim = options.head_dim,
                         .dtype = options.dtype,
                         .scale = spread / std::sqrt(static_cast<float>(options.head_dim)),
                         .q = random_rounded(graph.rows * width, options.dtype, 1),
                         .k = random_rounded(graph.columns * width, options.dtype, 2),
                         .v = random_rounded(is_dot ? graph.columns * width : 0, options.dtype, 3),
                         .bias = random_rounded(options.bias ? edge_heads : 0, bias_dtype(options), 4),
                         .edge_key = random_rounded(options.edge_key ? edges * key_length : 0, options.dtype, 5),
                         .edge_value = random_rounded(options.edge_value ? edges * width : 0, options.dtype, 6),
                         .fp32_bias = options.fp32_bias,
                         .score = options.score,
                         .att = random_rounded(att_parts(options.score) * width, DType::fp32, 9),
                         .self_loops = options.self_loops,
                         .weights = options.weights,
                         .weights_after_dropout = !is_dot,
                         .edge_dim = options.edge_dim};
  for (float& value : inputs.att) value *= inputs.scale;
  if (options.edge_dim > 0) {  // Multiples of a power of 2 make the projection exact.
    for (float& feature : inputs.edge_key) feature = std::round(16 * feature) / 16;
    for (const float weight : random_rounded(options.edge_dim * width, DType::fp32, 12))
      inputs.att.push_back(std::round(16 * weight) / 64);
  }
  const auto dropout = kernels::Dropout::with_chance(dropout_chance, nullptr);
  for (int64_t i = 0; options.dropout && i < edge_heads; ++i)
    inputs.dropout_factors.push_back(dropout.factor(dropout_seed, i));
  return inputs;
}

AttentionWorkload::AttentionWorkload(Device& device, DeviceGraph& graph, const HostGraph& host,
                                     AttentionProblem problem, const AttentionInputs& inputs)
    : device_(device), graph_(graph), problem_(std::move(problem)) {
  const auto values = [&](std::span<const float> floats) { return operand(from_floats(floats, inputs.dtype)); };
  const auto floats = [&](std::span<const float> given) { return static_cast<float*>(operand(std::as_bytes(given))); };
  ExpectedAttention forward = attention_reference(host, inputs);
  statistics_ = std::move(forward.statistics);
  call_ = {.q = values(inputs.q),
           .k = values(inputs.k),
           .v = values(inputs.v),
           .statistics = floats(statistics_),
           .bias = operand(from_floats(inputs.bias, inputs.bias_dtype())),
           .edge_key = values(inputs.edge_key),
           .edge_value = values(inputs.edge_value),
           .scale = inputs.score == Score::dot ? std::optional(inputs.scale) : std::nullopt,
           .dropout = problem_.options.dropout ? dropout_chance : 0,
           .seed = static_cast<const uint64_t*>(operand(std::as_bytes(std::span(&dropout_seed, 1)))),
           .att = floats(inputs.att),
           .negative_slope = inputs.negative_slope,
           .weights_after_dropout = inputs.weights_after_dropout};
  if (problem_.pass == Pass::forward) {
    call_.out = results_.add("out", std::move(forward.out));
    call_.weights = static_cast<float*>(results_.add("the weights", std::move(forward.weights)));
    return;
  }

  const std::vector<float> unrounded(forward.out.values.begin(), forward.out.values.end());
  const std::vector<float> out = to_floats(from_floats(unrounded, inputs.dtype), inputs.dtype);
  const std::vector<float> out_gradient = random_rounded(std::ssize(out), inputs.dtype, 8);
  const SoftmaxGradients others{
      .weights = {forward.weights.values.begin(), forward.weights.values.end()},
      .of_weights = random_rounded(std::ssize(forward.weights.values), DType::fp32, 10),
      .of_log_sum_exp = random_rounded(inputs.weights ? host.rows * inputs.heads : 0, DType::fp32, 11)};
  ExpectedGradients expected = attention_gradients_reference(host, inputs, out, out_gradient, others);
  call_.weights = floats(others.weights);
  call_.out = values(out);
  gradients_ = {values(out_gradient),
                results_.add("the gradient of q", std::move(expected.q)),
                results_.add("the gradient of k", std::move(expected.k)),
                results_.add("the gradient of v", std::move(expected.v)),
                results_.add("the gradient of bias", std::move(expected.bias)),
                results_.add("the gradient of edge_key", std::move(expected.edge_key)),
                results_.add("the gradient of edge_value", std::move(expected.edge_value)),
                static_cast<float*>(results_.add("the gradient of att", std::move(expected.att))),
                floats(others.of_weights),
                floats(others.of_log_sum_exp)};
}

void* AttentionWorkload::operand(std::span<const std::byte> bytes) {
  return operands_.emplace_back(uploaded(device_, bytes)).get();
}

AttentionLaunch AttentionWorkload::bind(const Plan& plan) const {
  AttentionLaunch launch = problem_.pass == Pass::forward ? bind_forward(problem_.options, graph_, call_)
                                                          : bind_backward(problem_.options, graph_, call_, gradients_);
  const size_t bytes = plan.prepare(launch);
  if (bytes > workspace_bytes_) {
    workspaces_.push_back(device_.allocate(bytes));
    workspace_bytes_ = bytes;
  }
  if (bytes > 0) launch.workspace = {workspaces_.back().get(), bytes};
  return launch;
}

Contestant AttentionWorkload::contestant(const Plan& plan) const {
  return {1, [&plan, launch = bind(plan)](int /*copy*/, Stream stream) mutable {
            launch.stream = stream;
            plan.run(launch);
          }};
}

void AttentionWorkload::run_on_poison(const Plan& plan) const {
  const AttentionLaunch launch = bind(plan);
  device_.fill(launch.workspace.data(), poison, launch.workspace.size());
  if (problem_.pass == Pass::forward) device_.fill(call_.statistics, poison, std::span(statistics_).size_bytes());
  plan.run(launch);
}

GuardedResults::Stored AttentionWorkload::results(const Plan& plan) const {
  return results_.after([&] { run_on_poison(plan); });
}

Verdict AttentionWorkload::check(const Plan& plan) const {
  Verdict verdict = results_.check([&] { run_on_poison(plan); });
  if (verdict.fault.empty())
    verdict.fault = statistics_fault(device_, call_.statistics, statistics_, problem_.options.heads);
  return verdict;
}

}  // namespace nmgen
