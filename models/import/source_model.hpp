#pragma once

#include "models/checkpoint/checkpoint.hpp"
#include "models/import/model_tensor.hpp"

namespace nmgen {

/// transformers' Conv1D layers, which keep their weight as [k, n]. Their names do not tell them from linear ones:
/// GPT-2's `c_proj` is one, and StarCoder's is not.
class Conv1dLayers {
 public:
  Conv1dLayers() = default;

  /// Call it before quantised weights are joined. `config` is empty where there is none.
  Conv1dLayers(const std::map<std::string, ModelTensor>& tensors, const std::filesystem::path& config);

  bool contains(std::string_view layer) const;

 private:
  std::map<std::string, bool, std::less<>> by_shapes_;  ///< For each block in which a bias shows the orientation.
  std::multimap<std::string, std::string> model_types_;
};

/// A checkpoint that is not packed, with each masked, compressed or quantised weight as the one tensor that it stands
/// for. It points into the checkpoint.
class SourceModel {
 public:
  /// Quantised layers take `dtype`, if one is given. Throws, naming it, at a form that we cannot read.
  explicit SourceModel(const Checkpoint& checkpoint, std::optional<DType> dtype = {});
  SourceModel(const SourceModel&) = delete;
  SourceModel& operator=(const SourceModel&) = delete;

  const Checkpoint& checkpoint() const { return checkpoint_; }

  /// Empty where there is no config, or it names none.
  const std::string& model_type() const { return model_type_; }

  const std::map<std::string, ModelTensor>& tensors() const { return tensors_; }

  /// Null where there is none.
  const ModelTensor* find(const std::string& name) const;

  bool is_conv1d(std::string_view layer) const { return conv1d_layers_.contains(layer); }

  /// Throws if the layer has a tensor that converting it would pass over.
  void require_no_other_parts(const std::string& layer) const;

  /// Whether any tensor is not stored as it is.
  bool is_encoded() const { return is_encoded_; }

  /// The tensors and the metadata of the shard's counterpart in an ordinary checkpoint.
  std::vector<const ModelTensor*> tensors_of(const SafetensorsFile& shard) const;
  Metadata metadata_of(const SafetensorsFile& shard) const;

 private:
  const Checkpoint& checkpoint_;
  std::string model_type_;
  std::map<std::string, ModelTensor> tensors_;
  std::map<const Tensor*, const ModelTensor*> by_first_part_;
  Conv1dLayers conv1d_layers_;
  bool is_encoded_ = false;
};

}  // namespace nmgen
