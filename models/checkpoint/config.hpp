// A transformers `config.json`.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>

#include "nmgen/experts.hpp"

namespace nmgen {

/// Where a `config.json` describes a quantisation. The second is compressed-tensors' earlier name.
inline constexpr std::array quant_config_keys = {"quantization_config", "compression_config"};

/// Where AutoGPTQ, AutoAWQ, ModelOpt and others keep it, beside the `config.json`.
inline constexpr std::array quant_config_files = {"quantize_config.json", "quant_config.json", "hf_quant_config.json",
                                                  "quantization_config.json"};

/// The `quant_method` of a packed model, by which transformers and vLLM choose nmgen.
inline constexpr std::string_view packed_quant_method = "nmgen";

/// The `transformers_weights` of a model that Python saved. Without nmgen, `from_pretrained` fails and quotes it.
inline constexpr std::string_view no_dense_weights = "dense weights (its layers are sparse, so import nmgen first)";

/// The settings of a config that are text, such as `model_type` and `hidden_act`.
using ConfigTexts = std::map<std::string, std::string>;

/// Nothing where the config names none. Throws if no kernel takes it.
std::optional<DType> config_dtype(const std::filesystem::path& path);

/// In lower case. Empty where the config names none.
std::string config_model_type(const std::filesystem::path& path);

/// The file that transformers reads in place of `model.safetensors`. Empty where the config names none.
std::string config_weights_name(const std::filesystem::path& path);

/// The `model_type` of the config, under "", and of each config inside it, under its key.
std::multimap<std::string, std::string> config_model_types(const std::filesystem::path& path);

/// With those of any `text_config`.
ConfigTexts config_texts(const std::filesystem::path& path);

/// Whether it is that of a model which generates text, and does not say that its head has a weight of its own.
bool config_may_tie_head(const std::filesystem::path& path);

/// Of the language model. Each is zero where the config does not say.
struct AttentionSizes {
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
};

AttentionSizes config_attention_sizes(const std::filesystem::path& path);

/// Where a config says how many experts each token has.
inline constexpr std::array active_experts_keys = {
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_topk", "moe_k"};

/// Of the language model.
struct ExpertSettings {
  int active = 0;               ///< Zero where the config does not say.
  std::string activation_name;  ///< As transformers has it.
  ExpertActivation activation;  ///< All but the function.
};

ExpertSettings config_expert_settings(const std::filesystem::path& path);

/// Copies the config for a model whose weights are no longer quantised or compressed as it says, and which has `dtype`
/// if one is given. That of a packed model names nmgen instead, and `packed_weights`: its one file or its index. One
/// that needs no other change keeps its other bytes.
void copy_config(const std::filesystem::path& from, const std::filesystem::path& to, std::optional<DType> dtype,
                 const std::optional<std::string>& packed_weights);

}  // namespace nmgen
