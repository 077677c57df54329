// Tells which quantised form each layer of a checkpoint has, and refuses those that nmgen cannot read.
#include <algorithm>
#include <array>

#include "formats/checkpoint.hpp"
#include "formats/encoded/forms.hpp"
#include "formats/errors.hpp"
#include "formats/layer_names.hpp"
#include "formats/model_config.hpp"

namespace nmgen {
namespace {

/// A quantised form, and the end of a tensor's name that gives it away.
struct QuantisedForm {
  std::string_view suffix;
  std::string_view name;
  StoredCodes (*read)(Parts&, const QuantConfig&);
};

constexpr QuantisedForm awq_form = {".qweight", "AWQ", read_awq};

/// In the order in which they are tried, since some have the tensors of those after them too.
constexpr auto quantised_forms = std::to_array<QuantisedForm>({
    {".qweight", "GPTQ", read_gptq},
    {".scale_packed", "marlin-24", read_marlin_24},
    {".weight_shape", "pack-quantized", read_pack_quantized},
    {".weight_scale_inv", "block fp8", read_scaled_bytes},
    {".weight_scale", "int- or float-quantized", read_scaled_bytes},
});

struct ForeignForm {
  std::string_view suffix;
  std::string_view name;
};

/// These are looked for first, since they share tensors with forms that we read.
constexpr auto foreign_forms = std::to_array<ForeignForm>({
    {".weight_global_scale", "NVFP4"},
    {".weight_scale_2", "NVFP4"},
    {"_proj_blocks", "MXFP4"},
    {".absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".W_q", "HQQ"},
    {".q_weight", "EXL2"},
    {".trellis", "EXL3"},
    {".codebooks", "AQLM"},
    {".weight._data", "Quanto"},
    {"._weight_qdata", "torchao"},
    {".biases", "MLX"},
    {".B_meta", "Sparse-Marlin"},
    {".pre_quant_scale", "ModelOpt"},
});

/// What must not be left over once every weight has been joined.
constexpr std::array stray_suffixes = {
    ".weight_packed", ".weight_zero_point", ".weight_g_idx", ".qzeros",   ".g_idx",
    ".scales",        ".compressed",        ".weight_mask",  "_mma_mask", "_scale_inv"};

void refuse_foreign_forms(const ModelTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with("weight.pattern")) {
      fail(
          "the tensor {} is from a sparse model's state dict, as save_pretrained writes it, which lacks the layers' "
          "shapes; give it to the converted model's load_state_dict, and write that with nmgen.save",
          name);
    }
    for (const auto& [suffix, form] : foreign_forms) {
      if (!name.ends_with(suffix)) continue;
      fail(
          "the tensor {} belongs to the {} format, which nmgen cannot read; decode the model with the library that "
          "wrote it",
          name, form);
    }
  }
}

void refuse_stray_parts(const ModelTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (const char* suffix : stray_suffixes) {
      if (!name.ends_with(suffix)) continue;
      fail("the tensor {} is part of a quantised, compressed or masked weight in a form that nmgen cannot read", name);
    }
  }
}

/// The two share their tensors' names. AWQ's codes are narrower than its scales.
bool is_awq(const ModelTensors& tensors, const std::string& layer) {
  const auto codes = tensors.find(layer + ".qweight");
  const auto scales = tensors.find(layer + ".scales");
  return codes != tensors.end() && scales != tensors.end() &&
         matrix_shape(codes->second).k != matrix_shape(scales->second).k;
}

/// Sets how the layer's activations are quantised. Returns whether its checkpoint would quantise them at all.
bool read_activations(Parts& parts, const QuantConfig& config, StoredCodes& stored) {
  for (const char* suffix : {".input_scale", ".activation_scale", ".act_scale"}) {
    const Tensor* scale = parts.take_if_present(suffix);
    if (scale != nullptr && has_one_value(*scale)) stored.input_scale = float_reader(*scale)(0);
  }
  const Tensor* zero = parts.take_if_present(".input_zero_point");
  const bool is_symmetric = zero == nullptr || is_all_zeros(*zero);

  // A scheme names its layers with Python's patterns and classes. Where those that fit agree, the names do not matter.
  Quant& quant = stored.quant;
  std::vector<QuantScheme> schemes = config.schemes;
  std::erase_if(schemes, [&](const QuantScheme& scheme) { return scheme.quant.weights != quant.weights; });
  if (schemes.empty() && stored.input_scale) {
    schemes.push_back({{.activations = quant.weights, .static_activations = true}, true});
  }
  const auto agrees = [&](const QuantScheme& scheme) { return scheme.quant.activations == quant.weights; };
  if (!schemes.empty() && is_symmetric && std::ranges::all_of(schemes, agrees)) {
    quant.activations = quant.weights;
    quant.static_activations = stored.input_scale && std::ranges::any_of(schemes, [](const QuantScheme& scheme) {
                                 return scheme.quant.static_activations;
                               });
  }
  return std::ranges::any_of(schemes, &QuantScheme::quantises_activations);
}

class QuantisedLayers {
 public:
  QuantisedLayers(ModelTensors& tensors, const Checkpoint& checkpoint, std::string_view model_type,
                  std::optional<DType> dtype)
      : tensors_(tensors), checkpoint_(checkpoint), model_type_(model_type), dtype_(dtype) {}

  void join_all() {
    const bool has_config = !checkpoint_.config_path().empty();
    const auto is_present = [&](const QuantisedForm& form) { return !prefixes_of(tensors_, form.suffix).empty(); };
    const bool is_quantised = std::ranges::any_of(quantised_forms, is_present);
    // Codes may mean something else without their config, so it counts whatever the weights' file is named.
    if (has_config || is_quantised) config_ = QuantConfig::find(checkpoint_.shards().front().path.parent_path());
    with_context(checkpoint_.path().string(), [&] {
      refuse_foreign_forms(tensors_);
      for (const QuantisedForm& form : quantised_forms) {
        for (const std::string& layer : prefixes_of(tensors_, form.suffix)) {
          join(layer, form.read == read_gptq && is_awq(tensors_, layer) ? awq_form : form);
        }
      }
      refuse_stray_parts(tensors_);
      if (!is_quantised && !config_.schemes.empty() && checkpoint_.is_folder()) {
        fail("{} describes a quantised model, but no tensors are in a form that nmgen reads", config_.path.string());
      }
    });
    if (unquantised_activations_ > 0) {
      warn(
          fmt::format("{} quantises the activations of {} layers in a way that nmgen does not, so x stays in their "
                      "dtype; their weights are exact",
                      checkpoint_.path().string(), unquantised_activations_));
    }
  }

 private:
  /// Libraries decode to the type of 16-bit scales. Scales of fp32 say nothing of the model's own type.
  DType dtype_for(DType scale_dtype) {
    if (dtype_) return *dtype_;
    if (scale_dtype != DType::fp32) return scale_dtype;
    const std::filesystem::path& config = checkpoint_.config_path();
    if (!config_dtype_) config_dtype_ = config.empty() ? DType::fp32 : config_dtype(config).value_or(DType::fp32);
    return *config_dtype_;
  }

  void join(const std::string& layer, const QuantisedForm& form) {
    with_context(fmt::format("layer {} ({})", layer, form.name), [&] {
      Parts parts(tensors_, layer);
      StoredCodes stored = form.read(parts, config_);
      const bool quantises_activations = read_activations(parts, config_, stored);
      const DType dtype = dtype_for(stored.quant.scale_dtype);
      ModelTensor tensor{{layer + ".weight", tensor_type(dtype), {stored.shape.n, stored.shape.k}}};
      matrix_shape(tensor);
      if (is_conv1d(model_type_, layer)) {
        if (form.suffix != awq_form.suffix) fail("it is a Conv1D, whose scales would run along its inputs");
        tensor.is_transposed = true;
        std::swap(tensor.shape[0], tensor.shape[1]);
      }
      stored.name = tensor.name;
      tensor.codes = std::make_shared<const CodedMatrix>(std::move(stored), dtype);
      tensor.decode = [codes = tensor.codes, dtype](int64_t first, int64_t end, std::byte* out) {
        codes->decode(first, end, dtype, out);
      };
      if (quantises_activations && tensor.codes->info().quant.activations == Number::none) ++unquantised_activations_;
      parts.join(std::move(tensor), form.name);
      tensors_.at(layer + ".weight").release();
    });
  }

  ModelTensors& tensors_;
  const Checkpoint& checkpoint_;
  std::string_view model_type_;
  std::optional<DType> dtype_;
  std::optional<DType> config_dtype_;
  QuantConfig config_;
  int64_t unquantised_activations_ = 0;
};

}  // namespace

void join_quantised(ModelTensors& tensors, const Checkpoint& checkpoint, std::string_view model_type,
                    std::optional<DType> dtype) {
  QuantisedLayers(tensors, checkpoint, model_type, dtype).join_all();
}

}  // namespace nmgen
