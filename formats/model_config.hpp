// A transformers `config.json`.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/fused_layers.hpp"
#include "formats/model_choice.hpp"

namespace nmgen {

/// A linear layer, under the name that it has in the model's checkpoint.
struct ConfigLayer {
  std::string name;
  Shape shape;
};

/// Throws for an architecture that is not known.
std::vector<ConfigLayer> config_layers(const std::filesystem::path& path);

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

/// Copies the config for a model whose weights are no longer quantised or compressed as it says, and which has `dtype`
/// if one is given. A config that needs no change keeps its bytes.
void copy_config(const std::filesystem::path& from, const std::filesystem::path& to, std::optional<DType> dtype);

}  // namespace nmgen
