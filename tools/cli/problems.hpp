// What `tune`, `compile`, `emit` and `bench` work on.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/layers/survey.hpp"
#include "runtime/linear_layer.hpp"
#include "tools/cli/graph_problems.hpp"

namespace nmgen {

struct ProblemOptions {
  ModelChoice model{.fuse = std::nullopt};
  std::vector<Pattern> patterns;  ///< Every layer is taken under each. Empty for the layers' own.
  std::vector<int64_t> batches;   ///< Empty for the command's default.
  Epilogue epilogue;              ///< Of the layers to which the model gives none.
  Fp32Products fp32 = Fp32Products::accurate;
  int tensor_parallel = 1;  ///< The GPUs that each layer is split over.
  GraphChoice graph;
  std::filesystem::path database;

  /// Whether the model's path is a graph file.
  bool is_graph() const;
  GraphProblems graph_problems() const { return {model.path, graph, model.dtype.value_or(DType::fp16)}; }

  LinearProblem problem(const LayerKind& kind, int64_t m) const {
    return {kind.info, m, kind.epilogue.activation, kind.epilogue.gated, fp32};
  }
  LinearLayer layer(const LayerKind& kind, PackedLayer host) const {
    return LinearLayer(std::move(host), kind.epilogue.activation, kind.epilogue.gated, fp32);
  }

  /// The buckets of `batches`, or all of them.
  std::vector<int> buckets() const;

  /// The model's layers as they run, under each pattern, with those that have the same kernels joined, names and all.
  std::vector<LayerKind> distinct_layers() const;
};

/// As in `4096x14336 2:4 bf16`, followed by any quant, `permuted` and `gated`.
std::string weight_text(const WeightInfo& weight, bool gated);

}  // namespace nmgen
