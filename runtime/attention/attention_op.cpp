#include "runtime/attention/attention_op.hpp"

#include <cmath>
#include <limits>

#include "formats/numbers/number_format.hpp"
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

}  // namespace

AttentionLaunch bind_forward(const AttentionOptions& options, DeviceGraph& graph, const AttentionCall& call) {
  const OperandChecks checks(options);
  if (!(call.dropout >= 0 && call.dropout <= 1)) fail("dropout is {}, but must be from 0 to 1", call.dropout);
  require_declared(call.bias != nullptr, options.bias, "bias");
  require_declared(call.edge_key != nullptr, options.edge_key, "edge_key");
  require_declared(call.edge_value != nullptr, options.edge_value, "edge_value");
  require_declared(call.dropout > 0, options.dropout, "dropout");
  if (options.bias && graph.edges() > 0) require_present(call.bias, size_of(bias_dtype(options)), "bias");
  if (options.dropout) require_present(call.seed, sizeof(uint64_t), "seed");
  require_aligned(call.statistics, alignof(kernels::SoftmaxTotals), "statistics");
  if (call.out != nullptr && (call.out == call.q || call.out == call.k || call.out == call.v)) {
    fail("out is q, k or v, but attention cannot run in place");
  }
  return {stream_and_workspace(call),
          &graph,
          {.q = checks.features(call.q, graph.rows(), "q", call.q_stride),
           .k = checks.features(call.k, graph.columns(), "k", call.k_stride),
           .v = checks.features(call.v, graph.columns(), "v", call.v_stride),
           .edge_key = checks.features(call.edge_key, options.edge_key ? graph.edges() : 0, "edge_key"),
           .edge_value = checks.features(call.edge_value, options.edge_value ? graph.edges() : 0, "edge_value"),
           .bias = call.bias,
           .scale = call.scale.value_or(static_cast<float>(1 / std::sqrt(options.head_dim))),
           .dropout = kernels::Dropout::with_chance(call.dropout, reinterpret_cast<const kernels::u64*>(call.seed)),
           .statistics = reinterpret_cast<kernels::SoftmaxTotals*>(call.statistics)},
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
  require_aligned(gradients.edge_key, checks.alignment(), "the gradient of edge_key");
  require_aligned(gradients.edge_value, checks.alignment(), "the gradient of edge_value");

  launch.operands.out = checks.features(call.out, graph.rows(), "out");
  launch.operands.out_gradient = checks.features(gradients.out, graph.rows(), "the gradient of out");
  launch.operands.bias_gradient = gradients.bias;
  launch.operands.edge_key_gradient = gradients.edge_key;
  launch.operands.edge_value_gradient = gradients.edge_value;
  launch.row_result = checks.result(gradients.q, graph.rows(), "the gradient of q");
  launch.key_gradient = checks.result(gradients.k, graph.columns(), "the gradient of k");
  launch.value_gradient = checks.result(gradients.v, graph.columns(), "the gradient of v");
  return launch;
}

const ResolvedPlan& AttentionOp::resolve(Device& device, DeviceGraph& graph, Pass pass, Stream stream) {
  if (&graph.device() != &device) fail("the graph was made in another CUDA context than the current one");
  const GraphKind kind = graph.kind(can_use_windows(options_, pass), stream);
  return plans_.resolve(device, {pass, kind}, [&] { return AttentionProblem(options_, pass, kind); });
}

size_t AttentionOp::prepare(Device& device, DeviceGraph& graph, Pass pass, Stream stream) {
  return resolve(device, graph, pass, stream).plan.prepare(AttentionLaunch{{stream}, &graph});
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
