#include "runtime/linear_layer.hpp"

#include "generator/linear/weight_layout.hpp"
#include "runtime/call_checks.hpp"
#include "support/errors.hpp"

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

LinearLayer::LinearLayer(PackedLayer layer, Activation activation, bool gated, Fp32Products fp32)
    : host_(std::move(layer)),
      single_row_(host_.weight.info, 1, activation, gated, fp32),
      weight_bytes_(layout_bytes(single_row_.weight)) {}

LinearProblem LinearLayer::problem(int64_t m) const {
  return {single_row_.weight, m, single_row_.activation, single_row_.gated, single_row_.fp32};
}

void LinearLayer::load(Device& device, void* weights) const {
  require_present(weights, weights_alignment, "weights");
  device.upload(weights, to_layout(host_.weight, single_row_.gated));
  if (!host_.bias.bytes.empty()) device.upload(static_cast<std::byte*>(weights) + weight_bytes_, host_.bias.bytes);
}

LinearLaunch LinearLayer::bind(const LinearCall& call) const {
  const WeightInfo& info = single_row_.weight;
  const int element = size_of(info.dtype);
  if (call.m < 0 || call.m > max_dimension) fail("m is {}, but must be from 0 to {}", call.m, max_dimension);
  if (call.x_scales != nullptr) require_takes_codes(info);
  require_present(call.weights, weights_alignment, "weights");
  require_aligned(call.x_scales, sizeof(float), "x_scales");
  require_present(call.x, call.x_scales != nullptr ? 1 : element, "x");
  require_present(call.y, element, "y");
  require_aligned(call.bias, element, "bias");
  require_aligned(call.residual, element, "residual");
  if (call.x == call.y) fail("y is x, but a layer cannot run in place");

  const auto* weights = static_cast<const kernels::u8*>(call.weights);
  const void* own_bias = host_.bias.bytes.empty() ? nullptr : weights + weight_bytes_;
  const int64_t columns = single_row_.output_columns();
  const int64_t y_stride = stride_of(call.y_stride, columns, "y_stride");
  const int64_t residual_stride = stride_of(call.residual_stride, columns, "residual_stride");
  if (call.residual == call.y && residual_stride != y_stride) {
    fail("the residual is y, so residual_stride must be {} like y_stride, not {}", y_stride, residual_stride);
  }
  return {stream_and_workspace(call),
          {.weights = weights,
           .x = call.x,
           .y = call.y,
           .bias = call.bias != nullptr ? call.bias : own_bias,
           .residual = call.residual,
           .m = call.m,
           .x_stride = stride_of(call.x_stride, info.k, "x_stride"),
           .y_stride = y_stride,
           .residual_stride = residual_stride,
           .x_scales = call.x_scales,
           .x_scale_stride = info.quant.static_activations ? 0 : 1,
           .constant_weights = call.constant_weights}};
}

}  // namespace nmgen
