// The architectures of transformers that nmgen knows. Each is one row of a table, which the commands and the Python
// package all read.
#pragma once

#include <map>

#include "formats/weight/experts_spec.hpp"
#include "formats/weight/packed_weight.hpp"

namespace nmgen {

/// What a kernel does to its product.
struct Epilogue {
  Activation activation = Activation::none;
  bool gated = false;

  bool operator==(const Epilogue&) const = default;
};

struct ModelLayer {
  std::string name;  ///< As in the model's checkpoint.
  WeightInfo info;
  int64_t stored_bytes = 0;               ///< What its checkpoint spends on it.
  std::vector<std::string> sources = {};  ///< Once fused: the layers whose rows it holds, in order, or itself alone.
  Epilogue epilogue = {};
  std::optional<ExpertsSpec> experts = {};  ///< If it is a whole mixture. `info` is then that of gate_up.
};

/// The activation of a block's MLP.
struct MlpActivation {
  std::string_view after = {};  ///< How the name ends of the layer that it directly follows. Empty if it is not known.
  std::string_view usual = {};  ///< Its name in transformers, where the config gives none under `key`.
  const char* key = "hidden_act";
};

struct Fusing {
  bool joins = true;  ///< Its code gives the members of each `Fusion` the same x. The package's tests run them all.
  MlpActivation activation = {};
};

namespace parts {

class Settings;

using Layers = std::vector<ModelLayer>;

/// The linear layers that a model, or a part of one, builds from its config.
using Part = Layers(const Settings&);

/// The defaults of one of transformers' config classes.
using Presets = std::map<std::string, int64_t>;

}  // namespace parts

/// Such a model has its language model's settings in `text_config`. That model alone has the type `NAME_text`.
struct Multimodal {
  std::string_view language_model = {};  ///< What its checkpoints have in place of `model` in `model.layers`.
  parts::Part* towers = nullptr;
};

struct Architecture {
  std::string_view model_type;
  parts::Part* layers;
  Fusing fusing;
  parts::Presets presets = {};
  Multimodal multimodal = {};
};

/// Null if it is not known.
const Architecture* find_architecture(std::string_view model_type);

constexpr int64_t max_config_layers = 100'000;

/// The layers' names and shapes. Throws for an architecture that is not known.
std::vector<ModelLayer> config_layers(const std::filesystem::path& path);

}  // namespace nmgen
