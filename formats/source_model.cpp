#include "formats/source_model.hpp"

#include "formats/encoded/forms.hpp"
#include "formats/errors.hpp"
#include "formats/model_config.hpp"

namespace nmgen {

SourceModel::SourceModel(const Checkpoint& checkpoint, std::optional<DType> dtype)
    : checkpoint_(checkpoint),
      model_type_(checkpoint.config_path().empty() ? "" : config_model_type(checkpoint.config_path())) {
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    tensors_.emplace_hint(tensors_.end(), name, ModelTensor{*tensor, {tensor}});
  }
  with_context(checkpoint.path().string(), [&] {
    join_masks(tensors_);
    join_bitmasks(tensors_);
  });
  conv1d_layers_ = Conv1dLayers(tensors_, checkpoint.config_path());
  join_quantised(tensors_, checkpoint, conv1d_layers_, dtype);
  for (const auto& [name, tensor] : tensors_) {
    by_first_part_[tensor.parts.front()] = &tensor;
    is_encoded_ |= !tensor.form.empty();
  }
}

const ModelTensor* SourceModel::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

void SourceModel::require_no_other_parts(const std::string& layer) const {
  with_context(checkpoint_.path().string(), [&] { refuse_other_parts(tensors_, layer); });
}

std::vector<const ModelTensor*> SourceModel::tensors_of(const SafetensorsFile& shard) const {
  std::vector<const ModelTensor*> tensors;
  for (const Tensor& part : shard.tensors) {
    if (const auto found = by_first_part_.find(&part); found != by_first_part_.end()) tensors.push_back(found->second);
  }
  return tensors;
}

Metadata SourceModel::metadata_of(const SafetensorsFile& shard) const {
  // That of an encoded checkpoint may describe its encoding, and may lack what transformers looks for.
  return is_encoded_ ? Metadata{{"format", "pt"}} : shard.metadata;
}

}  // namespace nmgen
