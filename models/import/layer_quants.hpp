// Which quant a config gives each layer, for when there are no tensors to look at.
#pragma once

#include <functional>

#include "models/import/quant_config.hpp"

namespace nmgen {

struct LayerQuant {
  Quant quant;
  std::string unreadable;  ///< What it is stored as instead, such as bitsandbytes' fp4, if nmgen cannot read that.
};

class LayerQuants {
 public:
  /// Reads a config, with any of `quant_config_files` beside a `config.json`. `dtype` overrides the config's own.
  /// Throws, naming it, at a method or a setting that we do not know. Without `reads_quants`, no layer has one.
  LayerQuants(const std::filesystem::path& config, std::optional<DType> dtype, bool reads_quants);

  DType dtype() const { return dtype_; }

  /// `layer` is named as in the checkpoint.
  LayerQuant of(const std::string& layer) const;

  /// Whether a rule is for a layer, given each way in which libraries spell its name.
  using Selects = std::function<bool(const std::vector<std::string>& spellings)>;

 private:
  DType dtype_ = DType::fp32;
  std::vector<std::pair<Selects, LayerQuant>> rules_;  ///< The first that selects a layer decides.
};

}  // namespace nmgen
