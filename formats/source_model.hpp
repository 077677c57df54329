#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint.hpp"
#include "formats/conv1d_layers.hpp"
#include "formats/model_tensor.hpp"

namespace nmgen {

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
