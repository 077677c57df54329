// The layers of whatever the command line calls MODEL.
#pragma once

#include <set>

#include "models/architectures/architectures.hpp"
#include "models/layers/selection.hpp"

namespace nmgen {

/// Layers that have the same weight but for its values, and the same name but for its numbers.
struct LayerKind {
  std::string name;  ///< With `*` for the numbers that differ: `model.layers.*.mlp.up_proj`.
  WeightInfo info;
  int64_t count = 0;
  std::vector<std::string> members;  ///< Each layer's own name.
  double stored_bytes = 0;           ///< What the checkpoint spends on all of them. With none, what a dense one would.
  std::vector<std::vector<std::string>> sources;  ///< For each member, the model's layers that it joins.
  Epilogue epilogue;
  std::optional<ExpertsSpec> experts;  ///< Only `model_layers` gives whole mixtures.
};

/// The layers to tune, compile or measure: at least one. A dense one is among them only if it is quantised or `choice`
/// asks for the dense pattern. Where there are no weights to say otherwise, the pattern is 2:4 and a shape's dtype is
/// bf16.
std::vector<LayerKind> model_layers(const ModelChoice& choice, const Progress& progress = {});

struct NearFitLayer {
  std::string name;
  NearFit fit;
};

struct ModelSurvey {
  std::vector<LayerKind> layers;  ///< Dense ones too.
  std::vector<SkippedMatrix> skipped;
  bool patterns_assumed = false;  ///< They were not read from weights.
  std::vector<NearFitLayer> near_fits;
  std::set<std::string> forms;  ///< Those of the layers that are masked, compressed or quantised by another library.
};

/// All that `model_layers` chooses from.
ModelSurvey survey_model(const ModelChoice& choice, const Progress& progress = {});

ModelSurvey survey_of(const LayerSelection& selection, const ModelChoice& choice = {},
                      const std::filesystem::path& config = {});

}  // namespace nmgen
