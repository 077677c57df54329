// What `tune`, `compile` and `bench` work on: a model's layers, layers of experts, or attention.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "formats/weight/experts_spec.hpp"
#include "generator/attention/problem.hpp"
#include "generator/linear/problem.hpp"
#include "models/layers/survey.hpp"
#include "runtime/dispatcher.hpp"
#include "tuner/search.hpp"

namespace nmgen {

struct GraphChoice {
  bool undirected = false;
  bool repeats = false;
  Score score = Score::dot;
  bool self_loops = false;
  bool weights = false;
  int heads = 1;
  int head_dim = 128;
  bool bias = false;
  bool edge_features = false;
  int edge_dim = 0;
  bool dropout = false;
  std::vector<Pass> passes = {Pass::forward, Pass::backward};
};

/// With `slots`, the attention that a GraphChoice describes is top-k attention.
struct TopKChoice {
  int slots = 0;
  int kv_heads = 0;  ///< Zero for as many as q has.
  int id_heads = 0;  ///< Zero for as many as k has.
};

/// If it `is_chosen`, the attention that a GraphChoice describes is over masks.
struct MasksChoice {
  bool is_chosen = false;
  bool quantised = false;
  std::string kind;  ///< Empty for all.
};

/// With a `count`, each `--shape` is the width and hidden size of a layer of experts.
struct ExpertsChoice {
  int count = 0;
  int active = 0;
  int total = 0;  ///< Zero if they are all in the layer.
  bool ungated = false;
  bool skewed = false;  ///< Of the routes that are timed.

  /// Of experts that each have this up projection.
  ExpertsSpec spec(const WeightInfo& up, Activation activation) const;
};

struct ProblemOptions {
  ModelChoice model{.fuse = std::nullopt};
  std::vector<Pattern> patterns;  ///< Every layer is taken under each. Empty for the layers' own.
  std::vector<int64_t> batches;   ///< Empty for the command's default.
  Epilogue epilogue;              ///< Of the layers to which the model gives none.
  Fp32Products fp32 = Fp32Products::accurate;
  GraphChoice graph;
  TopKChoice top_k;
  MasksChoice masks;
  ExpertsChoice experts;
  std::filesystem::path database;

  LinearSpec spec(const LayerKind& kind) const {
    return {kind.info, kind.epilogue.activation, kind.epilogue.gated, fp32};
  }

  /// The buckets of `batches`, or all of them.
  std::vector<int> buckets() const;

  /// The model's layers as they run, under each pattern, with those that have the same kernels joined, names and all.
  std::vector<LayerKind> distinct_layers() const;
};

/// Problems that compile side by side.
struct ProblemGroup {
  std::string name;
  std::vector<std::shared_ptr<const Problem>> problems;
};

struct BenchChoice {
  bool warm = false;
  bool verify = false;
  bool json = false;
};

/// Making one reads its files, but leaves the GPU untouched, so that the tuner may still fork.
class Subject {
 public:
  virtual ~Subject() = default;

  /// All that running it could ask for.
  virtual std::vector<ProblemGroup> problems() const = 0;

  /// They must not outlast this or the dispatcher.
  virtual std::vector<Job> jobs(Dispatcher& dispatcher) const = 0;

  /// Times what the runtime would run, and returns the report. Throws if a result is wrong.
  virtual std::string bench(Dispatcher& dispatcher, const BenchChoice& choice) const = 0;
};

std::unique_ptr<Subject> layers_subject(const ProblemOptions& options);
std::unique_ptr<Subject> graph_subject(const ProblemOptions& options);
std::unique_ptr<Subject> top_k_subject(const ProblemOptions& options);
std::unique_ptr<Subject> masks_subject(const ProblemOptions& options);
std::unique_ptr<Subject> experts_subject(const ProblemOptions& options, std::vector<LayerKind> mixtures);

/// The one that the options name, or else that the model's path holds.
std::unique_ptr<Subject> subject_of(const ProblemOptions& options);

/// As in `4096x14336 2:4 bf16`, followed by any quant, `permuted` and `gated`.
std::string weight_text(const WeightInfo& weight, bool gated);

}  // namespace nmgen
