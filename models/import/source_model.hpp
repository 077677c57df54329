// A checkpoint's tensors as an ordinary one would have them, whichever library wrote it.
#pragma once

#include "formats/weight/packing.hpp"
#include "models/checkpoint/checkpoint.hpp"

namespace nmgen {

class CodedMatrix;
class StackSplitter;
struct LayerRecord;

/// A tensor as an ordinary checkpoint would have it, however this one stores it. It points into its checkpoint.
struct ModelTensor : TensorInfo {
  std::vector<const Tensor*> parts;          ///< What it is made of. The first decides its shard.
  std::string form;                          ///< Such as `GPTQ`. Empty if it is stored as it is.
  ReadRows decode;                           ///< Empty if it is stored as it is. A tensor that is no matrix is one row.
  std::shared_ptr<const CodedMatrix> codes;  ///< If it is quantised. They are [n, k], even if this is [k, n].
  bool is_conv1d = false;                    ///< It is [k, n], though `decode` gives [n, k] if it has codes.
  const LayerRecord* in_stack = nullptr;     ///< For one expert's layer: where it lies in a stack.

  /// `decode`, or else a copy of the stored rows.
  ReadRows rows() const;

  SharedBytes read() const;

  int64_t stored_bytes() const;

  /// As `Tensor::release`.
  void release() const;
};

using ModelTensors = std::map<std::string, ModelTensor>;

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

  const ModelTensors& tensors() const { return tensors_; }

  /// The layers that those of `tensors` which are stacks of experts hold.
  const ModelTensors& stacked_layers() const { return stacked_layers_; }

  /// Among both. Null where there is none.
  const ModelTensor* find(const std::string& name) const;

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
  ModelTensors tensors_;
  std::shared_ptr<StackSplitter> splitter_;
  ModelTensors stacked_layers_;
  std::map<const Tensor*, const ModelTensor*> by_first_part_;
  bool is_encoded_ = false;
};

}  // namespace nmgen
