#include "models/import/quant_config.hpp"

#include <numeric>

#include <fmt/ranges.h>

#include "formats/weight/packed_weight.hpp"
#include "models/checkpoint/config.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

[[noreturn]] void refuse(std::string_view what) { throw UnreadableForm(what); }

constexpr std::string_view subject = "the quantisation";

/// In lower case, and empty where it is null or left out.
std::string word(const Json& object, const std::string& key) {
  return field(object, key).is_null() ? "" : lower_case(text_field(object, key, subject));
}

/// The first of `choices` where it is null or left out.
std::string choice(const Json& object, const std::string& key, Words choices) {
  if (field(object, key).is_null()) return std::string(*choices.begin());
  std::string found = word(object, key);
  if (!is_one_of(found, choices)) {
    fail("{}: '{}' is '{}', but must be {}", subject, key, found, fmt::join(choices, " or "));
  }
  return found;
}

bool flag(const Json& object, const std::string& key, bool usual = false) {
  return flag_field(object, key, usual, subject);
}

bool holds_floats(const Json& object) { return choice(object, "type", {"int", "float"}) == "float"; }

/// The first of two spellings that `object` has.
std::string either_key(const Json& object, const char* key, const char* older) {
  return object.contains(older) && !object.contains(key) ? older : key;
}

const NumberFormat* number_type(const Json& object, const std::string& bits_key, bool is_float) {
  const int64_t bits = count_field(object, bits_key, 64, subject);
  if (bits == 8) return is_float ? numbers::fp8 : numbers::int8;
  if (bits == 4 && !is_float) return numbers::int4;
  refuse(fmt::format("weights that are {}-bit {}", bits, is_float ? "floats" : "integers"));
}

/// A size of -1 is the whole row.
void read_group_size(const Json& object, const std::string& key, Quant& quant) {
  if (field(object, key).is_null() || field(object, key) == -1) return;
  quant.scales = ScaleShape::group;
  quant.group = static_cast<int>(count_field(object, key, Shape::max_size, subject));
}

void read_block_size(const Json& size, Quant& quant) {
  if (size != Json::array({Quant::block_size, Quant::block_size})) refuse("scales for blocks of " + size.dump());
  quant.scales = ScaleShape::block;
  quant.group = Quant::block_size;
}

/// One description of a quantisation. A config may have several.
struct Description {
  std::vector<QuantScheme> schemes;
  std::optional<ZeroPointOffset> gptq_offset;
  std::optional<bool> scales_divide;
  bool quantises_outputs = false;
};

void add_scheme(std::vector<QuantScheme>& schemes, const QuantScheme& scheme) {
  if (schemes.size() > 64) fail("there are more than the limit of 64 different ways to quantise a layer");
  if (std::ranges::count(schemes, scheme) == 0) schemes.push_back(scheme);
}

// These settings change nothing that the stored tensors mean.

/// How transformers, AutoGPTQ, GPTQModel and AutoRound found the codes.
constexpr std::string_view calibration_settings =
    "act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment damp_percent dataset "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input failsafe fallback foem gptaq "
    "gradient_accumulate_steps hessian hyb_act iters low_gpu_mem_usage lr max_input_length meta minmax_lr "
    "model_file_base_name model_name_or_path model_seqlen mse nsamples pack_impl pad_token_id producer provider "
    "scale_dtype seqlen supported_types tokenizer train_bs true_sequential";

/// Which layers are quantised, as the tensors show.
constexpr std::string_view selection_settings =
    "block_name_to_quantize exclude_modules ignore ignored_layers lm_head module_name_preceding_first_block "
    "modules_in_block_to_quantize modules_to_convert modules_to_not_convert quant_block_list to_quant_block_names";

/// Which kernels a library would run.
constexpr std::string_view kernel_settings =
    "backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len modules_to_fuse run_compressed "
    "use_cuda_fp16 use_exllama use_exllama_v2 use_optimized_inference";

bool is_listed(const std::string& key, std::string_view list) {
  return fmt::format(" {} ", list).find(' ' + key + ' ') != std::string::npos;
}

/// Throws at any other setting, unless it is null or empty.
void allow_only(const Json& object, std::string_view known) {
  if (object.is_null()) return;
  if (!object.is_object()) fail("{} has {} where it must have settings", subject, object.dump().substr(0, 80));
  for (const auto& setting : object.items()) {
    const auto lists = [&](std::string_view list) { return is_listed(setting.key(), list); };
    if (setting.value().empty() ||
        std::ranges::any_of(std::array{known, calibration_settings, selection_settings, kernel_settings}, lists))
      continue;
    fail(
        "{} has the setting '{}', which nmgen does not know; decode the model with the library that wrote it, or "
        "remove "
        "the setting if it does not change what the tensors mean",
        subject, setting.key());
  }
}

/// The value of a setting that has several spellings, which must agree. Empty where none is given.
std::string agreed_word(const Json& object, std::initializer_list<const char*> keys) {
  const char* first = nullptr;
  for (const char* key : keys) {
    if (word(object, key).empty()) continue;
    if (first == nullptr) first = key;
    if (word(object, key) != word(object, first)) fail("{}: '{}' and '{}' disagree", subject, first, key);
  }
  return first == nullptr ? "" : word(object, first);
}

/// GPTQModel's `dynamic` has other settings for some layers. Their tensors' shapes show the ones that are allowed.
void check_overrides(const Json& json, const std::function<void(const Json&)>& check) {
  check(json);
  const Json& overrides = field(json, "dynamic");
  if (!overrides.is_null() && !overrides.is_object()) fail("{}: 'dynamic' must be an object", subject);
  for (const auto& entry : overrides.items()) {
    if (entry.key().starts_with("-:")) continue;  // These layers are not quantised.
    with_context(fmt::format("dynamic: {}", entry.key()), [&] { check(entry.value()); });
  }
}

/// What GPTQ and AWQ have in common. `others` are the settings that only the whole model has.
void check_integer_settings(const Json& json, std::string_view others) {
  constexpr std::string_view of_layers =
      "bits group_size sym desc_act static_groups pack_dtype data_type act_bits act_group_size act_sym act_dynamic "
      "act_data_type";
  check_overrides(json, [&](const Json& settings) {
    allow_only(settings, fmt::format("{} {}", of_layers, &settings == &json ? others : ""));
    if (settings.contains("bits")) number_type(settings, "bits", false);
    choice(settings, "pack_dtype", {"int32"});
    choice(settings, "data_type", {"int"});
    if (!field(settings, "act_bits").is_null() && count_field(settings, "act_bits", 64, subject) < 16) {
      refuse("activations that are rounded to 'act_bits'");
    }
  });
}

Description read_gptq_config(const Json& json) {
  const std::string format = agreed_word(json, {"checkpoint_format", "format"});
  if (flag(json, "is_marlin_format")) refuse("GPTQ in the format 'marlin'");
  if (!is_one_of(format, {"", "gptq", "gptq_v2"})) refuse("GPTQ in the format '" + format + "'");
  if (!field(json, "rotation").is_null()) refuse("GPTQ with rotated activations ('rotation')");
  check_integer_settings(json, "quant_method method checkpoint_format format is_marlin_format dynamic");
  Quant quant{.weights = number_type(json, "bits", false), .zero_points = !flag(json, "sym", true)};
  read_group_size(json, "group_size", quant);
  quant.group_ids = flag(json, "desc_act") && !flag(json, "static_groups") && quant.group > 0;
  const bool carries = field(field(json, "meta"), "quantizer").dump().find("gptqmodel") != std::string::npos;
  const ZeroPointOffset in_version_1 = carries ? ZeroPointOffset::one_carried : ZeroPointOffset::one;
  return {.schemes = {{quant}}, .gptq_offset = format == "gptq_v2" ? ZeroPointOffset::none : in_version_1};
}

Description read_awq_config(const Json& json) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (const std::string order = word(json, key); !order.empty() && order != "gemm") {
      refuse("AWQ in the format '" + order + "'");
    }
  }
  if (word(json, "backend") == "llm-awq") refuse("AWQ in the format of llm-awq");
  check_integer_settings(json,
                         "quant_method method w_bit q_group_size zero_point version format checkpoint_format dynamic");
  Quant quant{.weights = number_type(json, either_key(json, "bits", "w_bit"), false),
              .zero_points = flag(json, "zero_point", !flag(json, "sym"))};
  read_group_size(json, either_key(json, "group_size", "q_group_size"), quant);
  return {.schemes = {{quant}}};
}

Description read_fp8_config(const Json& json) {
  check_overrides(json, [&](const Json& settings) {
    allow_only(settings,
               "quant_method method bits fmt format checkpoint_format activation_scheme weight_block_size "
               "weight_scale_method weight_scale_semantics scale_fmt store_dtype weight_per_tensor act_per_tensor "
               "expert_dtype kv_cache_scheme group_size desc_act sym pack_dtype dynamic");
    for (const char* key : {"fmt", "format", "checkpoint_format", "store_dtype", "expert_dtype"})
      choice(settings, key, {"e4m3", "float8_e4m3fn", "fp8"});
    choice(settings, "weight_scale_semantics", {"inverse"});
    choice(settings, "scale_fmt", {"float", "ue8m0"});  // Powers of two, in a type that the tensors state.
    if (!field(settings, "bits").is_null()) number_type(settings, "bits", true);
    if (Quant unused; !field(settings, "weight_block_size").is_null())
      read_block_size(settings["weight_block_size"], unused);
  });
  // Only GPTQModel has these two. Its layers leave x as it is.
  const bool divides = !word(json, "weight_scale_semantics").empty() || !word(json, "weight_scale_method").empty();
  const bool has_rows = choice(json, "weight_scale_method", {"tensor", "row", "block"}) == "row";
  Quant quant{.weights = numbers::fp8, .scales = has_rows ? ScaleShape::channel : ScaleShape::tensor};
  if (!divides || json.contains("activation_scheme")) quant.activations = numbers::fp8;
  quant.static_activations = choice(json, "activation_scheme", {"dynamic", "static"}) == "static";
  if (const Json& size = field(json, "weight_block_size"); !size.is_null()) read_block_size(size, quant);
  return {.schemes = {{quant, quant.quantises_x()}},
          .scales_divide = divides,
          .quantises_outputs = !field(json, "kv_cache_scheme").is_null()};
}

/// FBGEMM clips x to `activation_scale_ub` as it rounds it, which no kernel of ours does.
Description read_fbgemm_config(const Json& json) {
  allow_only(json, "quant_method activation_scale_ub");
  return {.schemes = {{{.weights = numbers::fp8}, true}}, .scales_divide = false};
}

/// Its `config_groups` only repeat `quant_algo`.
Description read_modelopt_config(const Json& settings) {
  if (word(settings, "quant_algo") != "fp8") refuse("ModelOpt's 'quant_algo' " + field(settings, "quant_algo").dump());
  allow_only(settings, "quant_method quant_algo config_groups group_size kv_cache_quant_algo kv_cache_scheme");
  const Quant quant{
      .weights = numbers::fp8, .activations = numbers::fp8, .scales = ScaleShape::tensor, .static_activations = true};
  return {.schemes = {{quant, true}},
          .scales_divide = false,
          .quantises_outputs =
              !field(settings, "kv_cache_quant_algo").is_null() || !field(settings, "kv_cache_scheme").is_null()};
}

/// Whether activation order leaves a `g_idx`. The other kinds put the columns back before they are saved.
bool orders_groups(const Json& weights) {
  if (field(weights, "actorder").is_boolean()) return flag(weights, "actorder");
  const std::string order = choice(weights, "actorder", {"weight", "static", "group", "dynamic"});
  return order == "group" || order == "dynamic";
}

QuantScheme read_config_group(const Json& group) {
  const Json& weights = field(group, "weights");
  Quant quant{.weights = number_type(weights, "num_bits", holds_floats(weights)),
              .zero_points = !flag(weights, "symmetric", true)};
  const std::string strategy = word(weights, "strategy");
  if (strategy == "block") {
    read_block_size(field(weights, "block_structure"), quant);
  } else if (strategy == "tensor") {
    quant.scales = ScaleShape::tensor;
  } else if (strategy == "group" || strategy.empty()) {
    read_group_size(weights, "group_size", quant);
  } else if (strategy != "channel") {
    refuse("scales by the strategy '" + strategy + "'");
  }
  quant.group_ids = orders_groups(weights) && quant.group > 0;

  const Json& inputs = field(group, "input_activations");
  if (inputs.is_null()) return {quant};
  const bool has_bytes = field(inputs, "num_bits").is_null() || count_field(inputs, "num_bits", 64, subject) == 8;
  if (has_bytes && flag(inputs, "symmetric", true)) {
    quant.activations = holds_floats(inputs) ? numbers::fp8 : numbers::int8;
    quant.static_activations = !flag(inputs, "dynamic");
  }
  return {quant, true};
}

void check_format(const Json& object, Words known) {
  const std::string format = word(object, "format");
  if (!is_one_of(format, {"", "dense"}) && !is_one_of(format, known)) {
    refuse("the compressed-tensors format '" + format + "'");
  }
}

Description read_compressed_tensors_config(const Json& json) {
  const Words formats = {"int-quantized",  "float-quantized", "naive-quantized",
                         "pack-quantized", "marlin-24",       "mixed-precision"};
  const Json& sparsity = field(json, "sparsity_config");
  check_format(json, formats);
  check_format(sparsity, {"sparse-bitmask", "sparse-24-bitmask"});
  if (!field(json, "transform_config").empty()) refuse("transforms, such as Hadamard rotations ('transform_config')");
  allow_only(json,
             "quant_method version format config_groups sparsity_config kv_cache_scheme quantization_status "
             "global_compression_ratio");
  allow_only(sparsity, "format targets global_sparsity sparsity_structure registry_requires_subclass");
  Description description{.quantises_outputs = !field(json, "kv_cache_scheme").is_null()};
  for (const Json& group : field(json, "config_groups")) {
    if (!group.is_object()) fail("each of 'config_groups' must be an object");
    check_format(group, formats);
    allow_only(group, "targets format weights input_activations output_activations");
    for (const char* key : {"weights", "input_activations", "output_activations"}) {
      allow_only(field(group, key),
                 "num_bits type symmetric strategy group_size block_structure dynamic actorder zp_dtype observer "
                 "observer_kwargs");
    }
    description.quantises_outputs |= !field(group, "output_activations").is_null();
    if (field(group, "weights").is_null()) continue;
    add_scheme(description.schemes, read_config_group(group));
    description.scales_divide = false;
  }
  return description;
}

/// Older files name no method.
std::string method_of(const Json& json) {
  if (json.contains("quant_method") || json.contains("method")) return agreed_word(json, {"quant_method", "method"});
  if (json.contains("load_in_8bit") || json.contains("load_in_4bit")) return "bitsandbytes";
  if (json.contains("quant_algo") || field(json, "quantization").contains("quant_algo")) return "modelopt";
  if (json.contains("w_bit") || json.contains("zero_point")) return "awq";
  if (json.contains("bits")) return json.contains("version") ? "awq" : "gptq";
  return json.contains("config_groups") || json.contains("sparsity_config") ? "compressed-tensors" : "";
}

/// AutoRound writes GPTQ's tensors or AWQ's. Its `extra_config` has other settings for some layers.
Json from_auto_round(Json json) {
  std::string format = word(json, "packing_format");
  if (format.empty() && word(json, "backend").starts_with("auto_round")) format = word(json, "backend");
  const bool is_awq = is_one_of(format, {"auto_round:auto_awq", "auto_round:awq"});
  const bool is_version_2 = is_one_of(format, {"auto_round", "auto_round:gptqmodel"});
  if (!is_awq && !is_version_2 &&
      !is_one_of(format, {"", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"})) {
    refuse("AutoRound's format '" + format + "'");
  }
  Json overrides = Json::object();
  for (const auto& entry : field(json, "extra_config").items()) {
    const bool is_kept = field(entry.value(), "bits").is_number() && entry.value()["bits"] >= 16;
    overrides[(is_kept ? "-:" : "+:") + entry.key()] = entry.value();
  }
  json.erase("packing_format");
  json.erase("extra_config");
  json["dynamic"] = overrides;
  json["quant_method"] = is_awq ? "awq" : "gptq";
  if (!is_awq) json["checkpoint_format"] = is_version_2 ? "gptq_v2" : "gptq";
  return json;
}

Description read_method(const Json& description) {
  const Json json = in_usual_terms(description);
  const std::string method = method_of(json);
  if (method == packed_quant_method) return {};  // Each packed layer has its own record.
  if (method == "gptq") return read_gptq_config(json);
  if (method == "awq") return read_awq_config(json);
  if (method == "fp8") return read_fp8_config(json);
  if (method == "modelopt") return read_modelopt_config(json);
  if (method == "fbgemm_fp8") return read_fbgemm_config(json);
  if (method == "compressed-tensors") return read_compressed_tensors_config(json);
  if (method == "mxfp4") refuse("MXFP4");
  // Which layers such a method quantises is not known either.
  fail("{}", UnreadableForm(method.empty() ? "a quantisation with no 'quant_method'"
                                           : "a model quantised with '" + method + "'")
                 .what());
}

/// Such as ChatGLM's `quantization_bit` and MLX's `quantization`. Audio codecs' `num_quantizers` is not about weights.
bool is_unread_setting(const std::string& key, const Json& value) {
  const bool is_off = value.empty() || value == false || value == 0 || value.dump() == R"("")";
  const bool is_named_so = key.starts_with("quant") || key.ends_with("_quant") || key.ends_with("quant_config") ||
                           key.ends_with("quantization_config");
  return !is_off && is_named_so && !key.starts_with("quantile") && !key.starts_with("quantizer_") &&
         !is_one_of(key, {"quantization_dim", "quantization_levels"});
}

/// Joins the descriptions in a model's files.
class ConfigReader {
 public:
  void read(const std::filesystem::path& path) {
    path_ = path;
    const Json json = read_json_object(path);
    if (std::ranges::count(quant_config_files, path.filename()) > 0) return add(json, path.string());
    search(json, path.string() + ": ");
  }

  const QuantConfig& config() const { return config_; }

 private:
  /// `place` is where the keys of `json` are, for messages.
  void search(const Json& json, const std::string& place) {
    for (const auto& entry : json.items()) {
      const std::string& key = entry.key();
      if (std::ranges::count(quant_config_keys, key) > 0) {
        if (!entry.value().empty()) add(entry.value(), place + key);
      } else if (is_unread_setting(key, entry.value()) && !place.ends_with("label2id.")) {
        config_.unread_setting = place + key;
      } else if (entry.value().is_structured()) {
        search(entry.value(), place + key + '.');
      }
    }
  }

  void add(const Json& json, const std::string& source) {
    const Description description = with_context(source, [&] { return read_method(json); });
    if (config_.schemes.empty()) config_.path = path_;
    for (const QuantScheme& scheme : description.schemes) add_scheme(config_.schemes, scheme);
    config_.quantises_outputs |= description.quantises_outputs;
    if (const auto offset = description.gptq_offset) {
      require_same("'checkpoint_format'", offset == ZeroPointOffset::none, source);
      if (config_.gptq_offset != ZeroPointOffset::one_carried) config_.gptq_offset = offset;
    }
    if (description.scales_divide) {
      require_same("'weight_scale_semantics'", *description.scales_divide, source);
      config_.scales_divide = *description.scales_divide;
    }
  }

  /// Nothing says which tensors a description is for, so all must give them one meaning.
  void require_same(const std::string& setting, bool value, const std::string& source) {
    const auto& [first_value, first_source] = stated_.try_emplace(setting, value, source).first->second;
    if (value != first_value) fail("{} and {} disagree on {}; correct one of them", first_source, source, setting);
  }

  std::filesystem::path path_;
  QuantConfig config_;
  std::map<std::string, std::pair<bool, std::string>> stated_;
};

}  // namespace

UnreadableForm::UnreadableForm(std::string_view form)
    : Error(fmt::format("it describes {}, which nmgen cannot read; decode the model with the library that wrote it",
                        form)),
      name(form) {}

std::string quant_method_of(const Json& description) { return method_of(description); }

Json in_usual_terms(const Json& description) {
  if (!description.is_object()) fail("{} must be an object", subject);
  Json json = description;
  const std::string method = method_of(json);
  if (is_one_of(method, {"auto-round", "auto_round", "intel/auto-round"})) return from_auto_round(json);
  if (method == "modelopt" && json.contains("quantization")) {  // Its own file has the settings one level down.
    allow_only(json, "quant_method quantization");
    if (!json["quantization"].is_object()) fail("{}: 'quantization' must be an object", subject);
    json = description["quantization"];
    json["quant_method"] = method;
  }
  if (is_one_of(method, {"gptq_marlin", "awq_marlin"})) json["quant_method"] = method.substr(0, method.find('_'));
  if (is_one_of(method, {"sparseml", "compressed_tensors"})) json["quant_method"] = "compressed-tensors";
  return json;
}

Quant described_quant(const Json& description, DType dtype) {
  const std::vector<QuantScheme> schemes = read_method(description).schemes;
  if (schemes.empty()) return {};
  Quant quant = schemes.front().quant;
  quant.scale_format = format_of(dtype);
  return runnable_quant(quant, dtype);
}

QuantConfig QuantConfig::find(const std::filesystem::path& folder) {
  ConfigReader reader;
  std::error_code ignored;
  if (std::filesystem::exists(folder / "config.json", ignored)) reader.read(folder / "config.json");
  for (const char* name : quant_config_files) {
    if (std::filesystem::exists(folder / name, ignored)) reader.read(folder / name);
  }
  return reader.config();
}

bool QuantConfig::always_has(bool Quant::*option, const NumberFormat* weights) const {
  const auto count = [&](bool value) {
    return std::ranges::count_if(
        schemes, [&](const QuantScheme& one) { return one.quant.weights == weights && one.quant.*option == value; });
  };
  return count(true) > 0 && count(false) == 0;
}

Quant runnable_quant(Quant described, DType dtype) {
  Quant quant = described;
  if (quant.scales == ScaleShape::block && quant.weights != numbers::fp8) quant.scales = ScaleShape::group;
  if (quant.scales == ScaleShape::group) {
    quant.group = std::gcd(quant.group, 128);
    if (quant.group < 32) {
      fail("its scales are for groups of {} columns, and nmgen reads only multiples of 32", described.group);
    }
  } else {
    quant.scale_format = numbers::fp32;  // The usual type, which holds the others exactly.
  }
  if (quant.zero_points && !quant.weights->is_integer)
    fail("its {} weights have zero points, which nmgen lacks", quant.weights->name);
  if (quant.activations != quant.weights || quant.scales == ScaleShape::group || quant.zero_points ||
      dtype == DType::fp32) {
    quant.activations = nullptr;
    quant.static_activations = false;
  }
  return quant;
}

}  // namespace nmgen
