#include "runtime/attention/attention_op.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/numbers/number_format.hpp"
#include "generator/attention/graph_jobs.hpp"
#include "runtime/plan.hpp"

namespace nmgen {
namespace {

class OperandChecks {
 public:
  explicit OperandChecks(const AttentionOptions& options)
      : element_(size_of(options.dtype)),
        alignment_(feature_vector(options) * element_),
        width_(int64_t{options.heads} * options.head_dim) {}

  /// Of `count` nodes or edges. With none, the pointer may well be null.
  kernels::Features features(const void* data, int64_t count, std::string_view name, int64_t stride = 0) const {
    if (count > 0) require_present(data, alignment_, name);
    if (stride == 0) stride = width_;
    if (stride < width_ || stride > std::numeric_limits<int>::max() / element_ || stride * element_ % alignment_ != 0) {
      fail("{}_stride is {}, but must be a multiple of {}, from {} elements to 2 GiB", name, stride,
           alignment_ / element_, width_);
    }
    return {static_cast<const kernels::u8*>(data), static_cast<int>(stride * element_)};
  }

  kernels::Features edge_key(const void* data, int64_t edges, int edge_dim) const {
    if (edge_dim == 0) return features(data, edges, "edge_key");
    if (edges > 0) require_present(data, sizeof(kernels::Words4), "edge_key");
    return {static_cast<const kernels::u8*>(data), edge_dim * element_};
  }

  void* result(void* data, int64_t count, std::string_view name) const {
    if (count > 0) require_present(data, alignment_, name);
    return data;
  }

  int alignment() const { return alignment_; }

 private:
  int element_;
  int alignment_;
  int64_t width_;
};

void require_declared(bool is_given, bool is_declared, std::string_view name) {
  if (is_given && !is_declared) fail("the call has {0}, so AttentionOptions::{0} must be set", name);
}

void require_absent(bool is_given, std::string_view name, Score score) {
  if (is_given) fail("the call has {}, which the score {} does not take", name, name_of(score));
}

kernels::SelfLoops self_loops_of(const AttentionOptions& options, const DeviceGraph& graph) {
  const int64_t loops = options.self_loops ? std::min(graph.rows(), graph.columns()) : 0;
  if (graph.edges() + loops > max_edges) fail("with self-loops there are more edges than the limit of {}", max_edges);
  return {static_cast<int>(loops), static_cast<int>(graph.edges())};
}

}  // namespace

AttentionLaunch bind_forward(const AttentionOptions& options, DeviceGraph& graph, const AttentionCall& call) {
  const OperandChecks checks(options);
  if (!(call.dropout >= 0 && call.dropout <= 1)) fail("dropout is {}, but must be from 0 to 1", call.dropout);
  require_declared(call.bias != nullptr, options.bias, "bias");
  require_declared(call.edge_key != nullptr, options.edge_key, "edge_key");
  require_declared(call.edge_value != nullptr, options.edge_value, "edge_value");
  require_declared(call.dropout > 0, options.dropout, "dropout");
  require_declared(call.weights != nullptr, options.weights, "weights");
  const kernels::SelfLoops loops = self_loops_of(options, graph);
  const int64_t edges = graph.edges() + loops.count;
  const bool is_dot = options.score == Score::dot;
  require_absent(is_dot && call.att != nullptr, "att", options.score);
  require_absent(!is_dot && call.v != nullptr, "v", options.score);
  require_absent(!is_dot && call.scale, "a scale", options.score);
  if (!is_dot) require_present(call.att, sizeof(kernels::Words4), "att");
  if (options.weights && edges > 0) {
    require_present(call.weights, sizeof(float), "weights");
    if (call.statistics == nullptr) fail("the weights are formed from the statistics, which are null");
  }
  if (options.bias && edges > 0) require_present(call.bias, size_of(bias_dtype(options)), "bias");
  if (options.dropout) require_present(call.seed, sizeof(uint64_t), "seed");
  require_aligned(call.statistics, alignof(kernels::SoftmaxTotals), "statistics");
  if (call.out != nullptr && (call.out == call.q || call.out == call.k || call.out == call.v)) {
    fail("out is q, k or v, but attention cannot run in place");
  }
  return {stream_and_workspace(call),
          &graph,
          {.q = checks.features(call.q, graph.rows(), "q", call.q_stride),
           .k = checks.features(call.k, graph.columns(), "k", call.k_stride),
           .v = checks.features(call.v, is_dot ? graph.columns() : 0, "v", call.v_stride),
           .edge_key = checks.edge_key(call.edge_key, options.edge_key ? edges : 0, options.edge_dim),
           .edge_value = checks.features(call.edge_value, options.edge_value ? edges : 0, "edge_value"),
           .bias = call.bias,
           .scale = is_dot ? call.scale.value_or(static_cast<float>(1 / std::sqrt(options.head_dim))) : 1,
           .dropout = kernels::Dropout::with_chance(call.dropout, reinterpret_cast<const kernels::u64*>(call.seed)),
           .statistics = reinterpret_cast<kernels::SoftmaxTotals*>(call.statistics),
           .att = call.att,
           .negative_slope = call.negative_slope,
           .loops = loops,
           .weights = call.weights,
           .weights_after_dropout = call.weights_after_dropout},
          checks.result(call.out, graph.rows(), "out")};
}

AttentionLaunch bind_backward(const AttentionOptions& options, DeviceGraph& graph, const AttentionCall& call,
                              const AttentionGradients& gradients) {
  const OperandChecks checks(options);
  AttentionLaunch launch = bind_forward(options, graph, call);
  if (call.statistics == nullptr && graph.rows() > 0) fail("the backward pass needs the statistics that `run` wrote");
  require_declared(gradients.bias != nullptr, options.bias, "bias");
  require_declared(gradients.edge_key != nullptr, options.edge_key, "edge_key");
  require_declared(gradients.edge_value != nullptr, options.edge_value, "edge_value");
  require_aligned(gradients.bias, size_of(bias_dtype(options)), "the gradient of bias");
  require_aligned(gradients.edge_key, options.edge_dim > 0 ? sizeof(kernels::Words4) : checks.alignment(),
                  "the gradient of edge_key");
  require_aligned(gradients.edge_value, checks.alignment(), "the gradient of edge_value");
  require_aligned(gradients.log_sum_exp, sizeof(float), "the gradient of the log-sum-exp");
  require_declared(gradients.weights != nullptr, options.weights, "weights");
  if (call.weights != nullptr) require_present(gradients.weights, sizeof(float), "the gradient of the weights");
  const bool is_dot = options.score == Score::dot;
  require_absent(is_dot && gradients.att != nullptr, "a gradient of att", options.score);
  require_absent(!is_dot && gradients.v != nullptr, "a gradient of v", options.score);
  if (!is_dot) require_present(gradients.att, sizeof(float), "the gradient of att");

  launch.operands.out = checks.features(call.out, graph.rows(), "out");
  launch.operands.out_gradient = checks.features(gradients.out, graph.rows(), "the gradient of out");
  launch.operands.weights_gradient = gradients.weights;
  launch.operands.log_sum_exp_gradient = gradients.log_sum_exp;
  launch.operands.att_gradient = gradients.att;
  launch.operands.bias_gradient = gradients.bias;
  launch.operands.edge_key_gradient = gradients.edge_key;
  launch.operands.edge_value_gradient = gradients.edge_value;
  launch.row_result = checks.result(gradients.q, graph.rows(), "the gradient of q");
  launch.key_gradient = checks.result(gradients.k, graph.columns(), "the gradient of k");
  launch.value_gradient = checks.result(gradients.v, is_dot ? graph.columns() : 0, "the gradient of v");
  return launch;
}

const ResolvedPlan& AttentionOp::resolve(Device& device, DeviceGraph& graph, Pass pass, Stream stream) {
  if (&graph.device() != &device) fail("the graph was made in another CUDA context than the current one");
  const GraphKind kind = graph.kind(can_use_windows(options_, pass), stream);
  return plans_.resolve(device, {pass, kind}, [&] { return AttentionProblem(options_, pass, kind); });
}

size_t AttentionOp::prepare(Device& device, DeviceGraph& graph, Pass pass, Stream stream) {
  const AttentionLaunch launch{{stream}, &graph, {.loops = self_loops_of(options_, graph)}};
  return resolve(device, graph, pass, stream).plan.prepare(launch);
}

void AttentionOp::warm_up(Device& device, Pass pass) {
  std::vector<AttentionProblem> of_kinds;
  for (const GraphKind kind : GraphKind::all()) {
    if (kind.reuse == 0 || can_use_windows(options_, pass)) of_kinds.emplace_back(options_, pass, kind);
  }
  const GraphJobsProblem jobs;
  std::vector<const Problem*> problems{&jobs};
  for (const AttentionProblem& problem : of_kinds) problems.push_back(&problem);
  plans_.dispatcher(device).prepare(problems);
}

void AttentionOp::run(Device& device, DeviceGraph& graph, const AttentionCall& call) {
  const AttentionLaunch launch = bind_forward(options_, graph, call);
  resolve(device, graph, Pass::forward, call.stream).plan.run(launch);
}

void AttentionOp::backward(Device& device, DeviceGraph& graph, const AttentionCall& call,
                           const AttentionGradients& gradients) {
  const AttentionLaunch launch = bind_backward(options_, graph, call, gradients);
  resolve(device, graph, Pass::backward, call.stream).plan.run(launch);
}

}  // namespace nmgen
