// The public PackedModel and Linear, which works in the thread's current context.
#include "nmgen/linear.hpp"

#include <tuple>

#include "compress/compress.hpp"
#include "formats/weight/slicing.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/linear_op.hpp"

namespace nmgen {
namespace {

/// Scales for a whole tensor become one for each row.
PackedLayer side_by_side(std::vector<PackedLayer> layers) {
  std::vector<PackedWeight> weights;
  for (size_t i = 0; i < layers.size(); ++i) {
    weights.push_back(layers[i].weight = with_row_scales(layers[i].weight));
    if (i > 0) {
      const std::string reason = stacking_obstacle(layers[i - 1], layers[i], /*gated=*/false,
                                                   fmt::format("layer {}", i - 1), fmt::format("layer {}", i));
      if (!reason.empty()) fail("{}", reason);
    }
  }
  return {stack_weights(weights).value(), stack_biases(layers)};
}

}  // namespace

class Linear::State : public LinearLayer {
 public:
  State(PackedLayer layer, const LinearOptions& given) : LinearLayer(std::move(layer), given), options(given) {}

  /// The weight's rows, with their bias.
  PackedLayer rows(int64_t first, int64_t end) const {
    const WeightInfo& info = host.weight.info;
    PackedLayer part{slice_weight(host.weight, {first, end}, {0, info.k})};
    const int64_t size = host.bias.bytes.empty() ? 0 : size_of(info.dtype);
    part.bias = SharedBytes::copy_of(host.bias.bytes.subspan(first * size, (end - first) * size));
    return part;
  }

  const LinearOptions options;
};

PackedModel::PackedModel(const std::filesystem::path& path) : reader_(std::make_shared<PackedReader>(path)) {}

std::vector<std::string> PackedModel::layer_names() const { return reader_->layer_names(); }

Linear::Linear(const HostWeight& weight, const LinearOptions& options)
    : state_(std::make_shared<State>(pack_layer(weight), options)) {}

Linear::Linear(const PackedModel& model, std::string_view name, const LinearOptions& options)
    : state_(std::make_shared<State>(model.reader_->layer(name), options)) {}

Linear::Linear(const PackedModel& model, std::string_view gate, std::string_view up, LinearOptions options) {
  options.gated = true;
  state_ =
      std::make_shared<State>(stack_layers(model.reader_->layer(gate), model.reader_->layer(up), gate, up), options);
}

Linear::Linear(std::shared_ptr<State> state) : state_(std::move(state)) {}

Linear Linear::join(Span<Linear> layers) {
  if (layers.size() == 0) fail("there are no layers to join");
  const State& first = *layers.begin()->state_;
  const auto fields = [](const LinearOptions& own) {
    return std::tie(own.activation, own.exact_fp32, own.fast_fp32, own.writes_codes, own.database);
  };
  std::vector<PackedLayer> parts;
  for (const Linear& layer : layers) {
    const State& own = *layer.state_;
    if (own.options.gated) fail("layer {} is gated, and cannot be joined with others", parts.size());
    if (fields(own.options) != fields(first.options)) fail("layers 0 and {} have different options", parts.size());
    parts.push_back(own.host);
  }
  return Linear(std::make_shared<State>(side_by_side(std::move(parts)), first.options));
}

Linear Linear::slice_outputs(int64_t start, int64_t stop) const {
  const int64_t outputs = out_features();
  if (start < 0 || start >= stop || stop > outputs) {
    fail("cannot take outputs {} to {}: a slice is not empty, and lies within the layer's {}", start, stop, outputs);
  }
  PackedLayer part = state_->rows(start, stop);
  if (state_->options.gated) part = stack_layers(part, state_->rows(outputs + start, outputs + stop), "the gate", "up");
  return Linear(std::make_shared<State>(std::move(part), state_->options));
}

Linear Linear::slice_inputs(int64_t start, int64_t stop) const {
  const LinearOptions& options = state_->options;
  if (options.activation != Activation::none || options.gated || options.writes_codes) {
    fail("slices of the inputs would not sum to the whole, as the layer has an activation or a gate, or writes codes");
  }
  const auto& [weight, bias] = state_->host;
  PackedLayer part{slice_weight(weight, {0, weight.info.n}, {start, stop}), start == 0 ? bias : SharedBytes()};
  return Linear(std::make_shared<State>(std::move(part), options));
}

int64_t Linear::in_features() const { return state_->host.weight.info.k; }
int64_t Linear::out_features() const { return state_->op.layout().spec().output_columns(); }
DType Linear::dtype() const { return state_->host.weight.info.dtype; }
Pattern Linear::pattern() const { return state_->host.weight.info.pattern; }
std::string Linear::quant() const { return state_->host.weight.info.quant.text(dtype()); }
size_t Linear::device_bytes() const { return state_->device_bytes(); }

void Linear::load(void* weights) const { state_->load(current_device(), weights); }

size_t Linear::workspace_bytes(int64_t m) const { return state_->op.workspace_bytes(m); }

void Linear::prepare(int64_t max_m) const { state_->op.prepare(current_device(), max_m); }

void Linear::run(const LinearCall& call) const {
  if (call.m != 0) state_->op.run(current_device(), state_->with_bias(call));
}

PlanInfo Linear::plan(int64_t m) const { return state_->op.resolve(current_device(), m).info; }

}  // namespace nmgen
