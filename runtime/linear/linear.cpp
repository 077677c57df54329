// The public PackedModel and Linear, which works in the thread's current context.
#include "nmgen/linear.hpp"

#include "compress/compress.hpp"
#include "formats/weight/slicing.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/linear_op.hpp"

namespace nmgen {

class Linear::State : public LinearLayer {
 public:
  using LinearLayer::LinearLayer;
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
