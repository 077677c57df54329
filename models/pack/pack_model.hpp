#pragma once

#include "compress/permutation_search.hpp"
#include "models/checkpoint/checkpoint_writer.hpp"
#include "models/layers/survey.hpp"

namespace nmgen {

struct PackOptions {
  ModelChoice model;  ///< A checkpoint. Any pattern is the one to store, and weights that break it are refused.
  std::filesystem::path output;
  std::vector<PruneRule> prune;      ///< Removes the smallest weights to reach these patterns.
  std::optional<float> input_scale;  ///< Every layer's, for a static quant.
  bool permute = false;              ///< First looks for an order of each layer's inputs in which pruning keeps more.
};

struct LayerLoss {
  std::string name;
  double loss = 0;  ///< What quantising changed, as a fraction of the pruned weight in the Frobenius norm.
};

struct PrunedLayer {
  std::string name;
  PruneLoss loss;
};

struct LayerKept {
  std::string name;
  KeptMagnitude kept;
};

struct PackReport {
  ModelSurvey survey;  ///< Its layers are those that were packed.
  WriteSummary summary;
  std::vector<PrunedLayer> pruned;
  std::vector<LayerLoss> losses;  ///< Of the layers that were quantised here.
  std::vector<LayerKept> kept;    ///< Of the layers whose permutation was searched for.
};

/// Throws, and writes nothing, if no layer would be packed.
PackReport pack_model(const PackOptions& options, const Progress& progress = {});

/// Writes the ordinary checkpoint that a packed, masked, compressed or quantised one stands for.
WriteSummary unpack_model(const std::filesystem::path& packed, const std::filesystem::path& output,
                          const Progress& progress = {});

}  // namespace nmgen
