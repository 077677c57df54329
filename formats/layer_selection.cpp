#include "formats/layer_selection.hpp"

#include <algorithm>
#include <array>

#include "formats/errors.hpp"
#include "formats/layer_names.hpp"
#include "formats/model_config.hpp"
#include "formats/pattern_detection.hpp"
#include "formats/transpose.hpp"

namespace nmgen {
namespace {

/// The end of a tensor's name that gives away weights which cannot be taken at face value.
struct EncodedForm {
  std::string_view suffix;
  std::string_view description;
};

constexpr auto encoded_forms = std::to_array<EncodedForm>({
    {".qweight", "quantised (GPTQ or AWQ)"},
    {".weight_packed", "quantised (pack-quantized or marlin-24)"},
    {".weight_scale", "quantised (int- or float-quantized)"},
    {".weight_scale_inv", "quantised (block fp8)"},
    {".weight.absmax", "quantised (bitsandbytes)"},
    {".SCB", "quantised (bitsandbytes)"},
    {".scales", "quantised"},
    {".bitmask", "compressed (sparse-bitmask or sparse-24-bitmask)"},
    {".weight_mask", "masked (torch.nn.utils.prune)"},
    {"weight_mma_mask", "masked (apex)"},
});

void refuse_encoded_weights(const Checkpoint& checkpoint) {
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    for (const auto& [suffix, description] : encoded_forms) {
      if (!name.ends_with(suffix)) continue;
      fail(
          "{} has the tensor {}, so its weights are {}, which this version cannot read; save the model with plain "
          "fp32, fp16 or bf16 weights",
          checkpoint.path().string(), name, description);
    }
  }
}

/// These architectures build their blocks of Conv1D, which keeps its weight as [k, n].
bool is_conv1d(std::string_view model_type, std::string_view name) {
  const bool uses_conv1d = model_type == "gpt2" || model_type == "openai-gpt" || model_type == "imagegpt";
  const std::string_view last = name_parts(name).back();
  return uses_conv1d && (last == "c_attn" || last == "q_attn" || last == "c_proj" || last == "c_fc");
}

SourceLayer as_layer(const Checkpoint& checkpoint, const Tensor& tensor, std::string_view model_type) {
  SourceLayer layer{layer_name_of(tensor.name), &tensor};
  layer.bias = checkpoint.find(layer.name + ".bias");
  layer.transposed = is_conv1d(model_type, layer.name);
  layer.info.n = tensor.shape[layer.transposed ? 1 : 0];
  layer.info.k = tensor.shape[layer.transposed ? 0 : 1];
  return layer;
}

/// Why the matrix cannot be a layer at all, or nothing.
std::string obstacle(const Checkpoint& checkpoint, const SourceLayer& layer) {
  if (!layer.weight->dtype()) return fmt::format("its type is {}", layer.weight->type);
  if (layer.weight->bytes.empty()) return "empty";
  if (layer.bias != nullptr && (!layer.bias->dtype() || layer.bias->shape != std::vector{layer.info.n})) {
    return fmt::format("its bias, {}, does not fit", layer.bias->describe());
  }
  if (layer.name == layer.weight->name && checkpoint.find(layer.name + ".weight") != nullptr) {
    return "another layer has its name";
  }
  return {};
}

void detect_patterns(std::vector<SourceLayer>& layers, const Progress& progress) {
  int64_t done = 0;
  for (SourceLayer& layer : layers) {
    WeightInfo source = layer.info;
    source.dtype = layer.source_dtype();
    layer.info.pattern = detect_pattern(layer.matrix().bytes, source, layer.info.dtype);
    layer.weight->release();
    if (progress) progress("Finding patterns", ++done, std::ssize(layers));
  }
}

}  // namespace

std::string_view usual_reason(const std::string& tensor, bool has_config,
                              const std::function<bool(const std::string&)>& has_tensor) {
  const std::string name = layer_name_of(tensor);
  // Beside an `up`, a `gate` is half of a gated MLP and no router.
  const bool gates_mlp = name.ends_with("gate") && has_tensor(name.substr(0, name.size() - 4) + "up.weight");
  if (const std::string_view role = special_role(name); !role.empty() && !gates_mlp) return role;
  if (has_config && name == tensor) return "not a linear layer";
  if (has_config && !is_inside_block(name)) return "outside the model's blocks";
  return {};
}

SharedBytes SourceLayer::matrix() const {
  return transposed ? SharedBytes::own(transpose(weight->bytes, info.k, info.n, source_dtype())) : weight->shared();
}

LayerSelection select_layers(const Checkpoint& checkpoint, const ModelChoice& choice, const Progress& progress) {
  refuse_encoded_weights(checkpoint);
  const std::string model_type = checkpoint.config_path().empty() ? "" : config_model_type(checkpoint.config_path());
  const auto has_tensor = [&](const std::string& name) { return checkpoint.find(name) != nullptr; };
  LayerFilter filter(choice);
  LayerSelection selection;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (tensor->shape.size() != 2) continue;
    SourceLayer layer = as_layer(checkpoint, *tensor, model_type);
    std::string reason = filter.reason_to_skip(layer.name, usual_reason(name, !model_type.empty(), has_tensor));
    if (reason.empty()) reason = obstacle(checkpoint, layer);
    if (reason.empty()) {
      layer.info = choice.applied_to({layer.info.n, layer.info.k, layer.source_dtype()}, layer.name);
      selection.layers.push_back(std::move(layer));
    } else {
      selection.skipped.push_back({layer.name, {layer.info.n, layer.info.k}, reason});
    }
  }
  filter.check_globs();
  std::ranges::sort(selection.layers, natural_less, &SourceLayer::name);
  std::ranges::sort(selection.skipped, natural_less, &SkippedMatrix::name);
  if (!choice.pattern) detect_patterns(selection.layers, progress);
  return selection;
}

}  // namespace nmgen
