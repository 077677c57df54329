#include "runtime/linear/linear_op.hpp"

#include "generator/linear/unsqueezing.hpp"
#include "runtime/plan.hpp"

namespace nmgen {
namespace {

constexpr int weights_alignment = 16;

void require_takes_codes(const WeightInfo& info) {
  if (!info.quant.quantises_x()) {
    fail("x_scales is given, but a layer whose quant is {} takes x in {}", info.quant.text(info.dtype),
         name_of(info.dtype));
  }
  if (info.quant.outliers > 0) {
    fail("x_scales is given, but a layer with outliers must quantise x itself: pass x in {}", name_of(info.dtype));
  }
}

}  // namespace

LinearLaunch bind(const LinearSpec& spec, const LinearCall& call) {
  const WeightInfo& info = spec.weight;
  const int element = size_of(info.dtype);
  require_batch(call.m);
  if (call.x_scales != nullptr) require_takes_codes(info);
  require_present(call.weights, weights_alignment, "weights");
  require_aligned(call.x_scales, sizeof(float), "x_scales");
  require_present(call.x, call.x_scales != nullptr ? 1 : element, "x");
  require_present(call.y, spec.output_bytes(), "y");
  if (spec.writes_codes) {
    require_present(call.y_scale, sizeof(float), "y_scale");
    if (call.residual == call.y) fail("the residual is y, but y holds codes");
  } else if (call.y_scale != nullptr) {
    fail("y_scale is given, but the layer was made without writes_codes");
  }
  require_aligned(call.bias, element, "bias");
  require_aligned(call.residual, element, "residual");
  if (call.x == call.y) fail("y is x, but a layer cannot run in place");

  const int64_t columns = spec.output_columns();
  const int64_t y_stride = stride_of(call.y_stride, columns, "y_stride");
  const int64_t residual_stride = stride_of(call.residual_stride, columns, "residual_stride");
  if (call.residual == call.y && residual_stride != y_stride) {
    fail("the residual is y, so residual_stride must be {} like y_stride, not {}", y_stride, residual_stride);
  }
  return {stream_and_workspace(call),
          {.weights = static_cast<const kernels::u8*>(call.weights),
           .x = call.x,
           .y = call.y,
           .bias = call.bias,
           .residual = call.residual,
           .m = call.m,
           .x_stride = stride_of(call.x_stride, info.k, "x_stride"),
           .y_stride = y_stride,
           .residual_stride = residual_stride,
           .x_scales = call.x_scales,
           .x_scale_stride = info.quant.static_activations ? 0 : 1,
           .constant_weights = call.constant_weights,
           .y_scale = call.y_scale}};
}

size_t LinearOp::workspace_bytes(int64_t m) const {
  require_batch(m);
  return m > 0 ? linear_workspace_bytes(*layout_, m) : 0;
}

const ResolvedPlan& LinearOp::resolve(Device& device, int64_t m) {
  return plans_.resolve(device, bucket_index(m), [&] { return problem(m); });
}

void LinearOp::prepare(Device& device, int64_t max_m) {
  const auto buckets = buckets_up_to(max_m);
  std::vector<LinearProblem> problems;
  problems.reserve(buckets.size());
  for (const int m : buckets) problems.emplace_back(layout_, m);
  plans_.prepare(device, problems);
  for (const int m : buckets) resolve(device, m);
}

void LinearOp::run(Device& device, const LinearCall& call) {
  if (call.m == 0) return;  // Empty operands may well be null.
  const LinearLaunch launch = bind(layout_->spec(), call);
  const ResolvedPlan& own = resolve(device, call.m);
  // A plan is right for any m, so a call that has no room to unsqueeze takes one that never does.
  const bool lacks_room = own.info.family == unsqueezed_family && launch.workspace.size() < workspace_bytes(call.m);
  (lacks_room ? resolve(device, largest_squeezed_batch) : own).plan.run(launch);
}

const Plan& LinearOp::expansion(Device& device) {
  return plans_.resolve(device, batch_buckets.size(), [&] { return ExpandProblem(layout_->spec().weight); }).plan;
}

void LinearLayer::load(Device& device, void* weights) const {
  require_present(weights, weights_alignment, "weights");
  device.upload(weights, op.layout().write(host.weight));
  if (!host.bias.bytes.empty()) device.upload(static_cast<std::byte*>(weights) + op.layout().bytes(), host.bias.bytes);
}

LinearCall LinearLayer::with_bias(LinearCall call) const {
  if (call.bias == nullptr && call.weights != nullptr && !host.bias.bytes.empty()) {
    call.bias = static_cast<const std::byte*>(call.weights) + op.layout().bytes();
  }
  return call;
}

}  // namespace nmgen
