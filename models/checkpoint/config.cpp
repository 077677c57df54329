#include "models/checkpoint/config.hpp"

#include "formats/numbers/number_format.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

/// transformers 4.56 renamed the second to the first.
constexpr std::array dtype_keys = {"dtype", "torch_dtype"};

std::string torch_name(DType dtype) {
  if (dtype == DType::fp32) return "float32";
  return dtype == DType::fp16 ? "float16" : "bfloat16";
}

std::string model_type_of(const Json& config, const std::filesystem::path& path) {
  return field(config, "model_type").is_null() ? "" : lower_case(text_field(config, "model_type", path.string()));
}

void add_model_types(const Json& config, const std::string& key, std::multimap<std::string, std::string>& types) {
  if (const Json& type = field(config, "model_type"); type.is_string())
    types.emplace(key, lower_case(type.get<std::string>()));
  if (!config.is_structured()) return;
  for (const auto& part : config.items()) add_model_types(part.value(), part.key(), types);
}

/// In the config and in each one inside it.
void update_config(Json& config, std::optional<DType> dtype) {
  if (!config.is_structured()) return;
  if (config.is_object()) {
    for (const char* key : quant_config_keys) config.erase(key);
    for (const char* key : dtype_keys) {
      if (dtype && config.contains(key)) config[key] = torch_name(*dtype);
    }
  }
  for (Json& part : config) update_config(part, dtype);
}

/// It comes and goes as text, so that the rest of the file can keep its bytes.
std::string packed_mark(const Json& weights) {
  return fmt::format("\n  \"quantization_config\": {{\"quant_method\": \"{}\", \"weights\": {}}}", packed_quant_method,
                     weights.dump());
}

}  // namespace

std::optional<DType> config_dtype(const std::filesystem::path& path) {
  const Json config = read_json_object(path);
  for (const Json* part : {&config, &field(config, "text_config")}) {
    for (const char* key : dtype_keys) {
      if (field(*part, key).is_null()) continue;
      const std::string name = text_field(*part, key, path.string());
      for (const DType dtype : dtypes) {
        if (lower_case(name) == torch_name(dtype)) return dtype;
      }
      fail("{}: '{}' is '{}', not float32, float16 or bfloat16; choose with --dtype", path.string(), key, name);
    }
  }
  return std::nullopt;
}

std::string config_model_type(const std::filesystem::path& path) { return model_type_of(read_json_object(path), path); }

std::string config_weights_name(const std::filesystem::path& path) {
  constexpr const char* key = "transformers_weights";
  const Json config = read_json_object(path);
  const std::string name = field(config, key).is_null() ? "" : text_field(config, key, path.string());
  return name == no_dense_weights ? "" : name;
}

std::multimap<std::string, std::string> config_model_types(const std::filesystem::path& path) {
  std::multimap<std::string, std::string> types;
  add_model_types(read_json_object(path), "", types);
  return types;
}

ConfigTexts config_texts(const std::filesystem::path& path) {
  const Json config = read_json_object(path);
  ConfigTexts texts = {{"model_type", model_type_of(config, path)}};
  for (const Json* part : {&field(config, "text_config"), &config}) {
    for (const auto& entry : part->items()) {
      if (entry.value().is_string()) texts.emplace(entry.key(), entry.value().get<std::string>());
    }
  }
  return texts;
}

bool config_may_tie_head(const std::filesystem::path& path) {
  constexpr const char* key = "tie_word_embeddings";
  const Json config = read_json_object(path);
  const Json& ties = field(config.contains(key) ? config : field(config, "text_config"), key);
  const std::string classes = field(config, "architectures").dump();
  return ties != false && mentions_any(classes, {"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"});
}

AttentionSizes config_attention_sizes(const std::filesystem::path& path) {
  const Json whole = read_json_object(path);
  const Json& config = field(whole, "text_config").is_object() ? field(whole, "text_config") : whole;
  const auto size = [&](const char* key) {
    return field(config, key).is_number() ? count_field(config, key, INT32_MAX, path.string()) : 0;
  };
  return {size("hidden_size"), size("num_attention_heads"), size("num_key_value_heads")};
}

ExpertSettings config_expert_settings(const std::filesystem::path& path) {
  const Json whole = read_json_object(path);
  const Json& config = field(whole, "text_config").is_object() ? field(whole, "text_config") : whole;
  ExpertSettings settings;
  for (const char* key : active_experts_keys) {
    if (settings.active == 0 && field(config, key).is_number())
      settings.active = static_cast<int>(count_field(config, key, INT32_MAX, path.string()));
  }
  for (const char* key : {"hidden_act", "hidden_activation", "mlp_hidden_act"}) {
    if (field(config, key).is_string()) settings.activation_name = text_field(config, key, path.string());
  }
  ExpertActivation& activation = settings.activation;
  if (model_type_of(whole, path) == "gpt_oss") activation = {.alpha = 1.702F, .limit = 7};
  for (const auto& [key, number] :
       {std::pair{"swiglu_alpha", &activation.alpha}, {"swiglu_limit", &activation.limit}}) {
    if (field(config, key).is_number() && field(config, key) > 0) *number = field(config, key).get<float>();
  }
  activation.up_offset = activation.alpha == 1 ? 0 : 1;
  return settings;
}

void copy_config(const std::filesystem::path& from, const std::filesystem::path& to, std::optional<DType> dtype,
                 const std::optional<std::string>& packed_weights) {
  Json original = read_json_object(from);
  const std::string mark = packed_mark(field(field(original, "quantization_config"), "weights"));
  std::string text(MappedFile(from).text());
  if (const size_t place = text.find('{') + 1; text.compare(place, mark.size(), mark) == 0) {
    text.erase(place, mark.size() + (text[place + mark.size()] == ',' ? 1 : 0));
    original.erase("quantization_config");
  }
  Json config = original;
  if (dtype && !config.contains("dtype")) config["torch_dtype"] = nullptr;
  if (field(config, "transformers_weights") == std::string(no_dense_weights)) config.erase("transformers_weights");
  update_config(config, dtype);
  if (config != original) text = config.dump(2) + '\n';
  if (packed_weights) text.insert(text.find('{') + 1, packed_mark(*packed_weights) + (config.empty() ? "" : ","));
  write_file(to, text);
}

}  // namespace nmgen
