// Which of a model's matrices are layers, which of those the user chose, and what their patterns are to be.
#pragma once

#include "compress/detection.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "models/import/coded_matrix.hpp"
#include "models/import/source_model.hpp"
#include "models/layers/rules.hpp"
#include "support/parallel.hpp"

namespace nmgen {

/// The command line's MODEL, and the options that choose and change its layers.
struct ModelChoice {
  std::filesystem::path path;  ///< A checkpoint file or folder, a packed model or a config. Empty with `shapes`.
  std::vector<Shape> shapes;
  std::optional<Pattern> pattern;  ///< Taken on trust, in place of each layer's own.
  std::optional<DType> dtype;
  std::vector<std::string> only;  ///< Globs on layer names. They replace the usual selection.
  std::vector<std::string> skip;
  std::optional<std::string> quant;    ///< As text, since what it means depends on each layer's dtype.
  std::vector<QuantRule> quant_rules;  ///< They overrule `quant` for the layers that they match.
  std::optional<std::string> head;     ///< A quant for the output head, which is then a dense layer, whatever the rest.
  std::optional<bool> fuse = false;    ///< As `fuse_layers` takes it.
  bool permuted = false;               ///< Every layer is, whatever the model says.
  int gpus = 0;       ///< Unless it is zero, the layers are taken as vLLM runs them on this many tensor-parallel GPUs.
  bool lora = false;  ///< An adapter adds to each product, so no kernel applies an activation.
  bool joins_experts = false;    ///< A mixture is one entry, and not its experts' layers.
  bool expert_parallel = false;  ///< Each of the GPUs holds whole experts.

  /// Nothing if the layer keeps its own.
  std::optional<std::string> quant_of(const std::string& layer) const;

  /// Throws if a rule matches none of these layers, or if the rules part the experts of a projection.
  void check_quant_rules(const std::map<std::string, WeightInfo>& chosen) const;

  /// A layer's own weight, with what was chosen in its place. Throws, naming the layer, if its dtype has no such quant.
  WeightInfo applied_to(const WeightInfo& own, const std::string& layer) const;

  /// What is chosen for the output head. Throws if `head` does not suit one.
  ModelChoice for_head() const;
};

/// A matrix that is left as it is.
struct SkippedMatrix {
  std::string name;
  Shape shape;
  std::string reason;
};

/// What messages call the options that take globs.
struct GlobOptionNames {
  std::string_view only = "--only";
  std::string_view skip = "--skip";
};

/// For each matrix, by the name of its tensor: why it is skipped. An empty reason selects it.
using Reasons = std::map<std::string, std::string>;

/// Adds what the names say, which comes before any other reason.
void add_usual_reasons(Reasons& reasons, bool has_config);

/// `--only` overrules those reasons, and `--skip` wins over it. A glob that matches nothing is a mistake: an error in
/// `--only`, else a warning.
void apply_globs(Reasons& reasons, const ModelChoice& choice, GlobOptionNames names = {});

/// It points into its model.
struct SourceLayer {
  std::string name;
  const ModelTensor* weight = nullptr;
  const ModelTensor* bias = nullptr;  ///< Null where there is none.
  WeightInfo info;                    ///< As it would be packed, so the dtype may not be the tensor's.
  std::optional<NearFit> near_fit;
  bool is_head = false;  ///< It is never pruned.

  /// Whether it is a head that is made from the embedding, which stays as it is.
  bool is_untied() const { return name != layer_name_of(weight->name); }

  /// Null unless its checkpoint has quantised it, and those codes are to be kept.
  const CodedMatrix* codes() const { return info.quant.is_none() ? nullptr : weight->codes.get(); }

  DType source_dtype() const { return weight->dtype().value(); }

  /// [n, k] in the source's dtype. Rows that another library has encoded are decoded only as they are sliced.
  DenseRows rows() const;

  /// To the weight that `info` describes, whatever `options` say of its pattern, dtype and quant.
  Compressed compress(CompressOptions options = {}, const WriteSlab& write = {}) const;

  /// The name of the checkpoint's tensor that holds it.
  const std::string& holder() const { return weight->in_stack != nullptr ? weight->in_stack->stack : weight->name; }

  LayerRecord record() const;
};

struct LayerSelection {
  std::vector<SourceLayer> layers;  ///< Dense ones too, in natural order.
  std::vector<SkippedMatrix> skipped;
};

/// Reads every selected weight to find its pattern, unless `choice` names one.
LayerSelection select_layers(const SourceModel& model, const ModelChoice& choice, const Progress& progress);

/// The experts' layers that one kernel runs, which must therefore agree in pattern, quant and being permuted.
std::vector<std::vector<SourceLayer*>> projections_among(std::vector<SourceLayer>& layers);

/// Leaves the layers that are sparse or are to be quantised, and any other experts of their mixtures.
void skip_dense_layers(LayerSelection& selection);

}  // namespace nmgen
