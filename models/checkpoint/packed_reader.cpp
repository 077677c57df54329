#include "models/checkpoint/packed_reader.hpp"

#include <set>

#include "formats/weight/check.hpp"
#include "formats/weight/conversion.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

void require_tensor(const Checkpoint& checkpoint, const TensorInfo& wanted) {
  const std::string path = checkpoint.path().string();
  const Tensor* tensor = checkpoint.find(wanted.name);
  if (tensor == nullptr) fail("{} lacks the tensor {}; if it is a shard, name its folder", path, wanted.name);
  if (*tensor != wanted) {
    fail("{} is damaged: tensor {} is {}, not {}; pack the model again", path, wanted.name, tensor->describe(),
         wanted.describe());
  }
}

/// It may have any dtype.
void require_bias(const Checkpoint& checkpoint, const LayerRecord& record) {
  const Tensor* bias = checkpoint.find(record.bias);
  const DType dtype = bias != nullptr && bias->dtype() ? *bias->dtype() : record.info.dtype;
  require_tensor(checkpoint, {record.bias, tensor_type(dtype), {record.info.n}});
}

}  // namespace

PackedReader::PackedReader(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {
  // The header is read first, so that a newer file is refused for its version, and not as damaged.
  for (const SafetensorsFile& file : checkpoint_.shards())
    shards_.push_back({&file, read_packed_header(file), listed_checksums(file)});
  for (PackedShard& shard : shards_) {
    std::set<std::string> packed;
    for (const LayerRecord& record : shard.header.layers) {
      if (!record.bias.empty()) require_bias(checkpoint_, record);
      for (const WeightPart& part : record.parts()) {
        require_tensor(checkpoint_, part);
        packed.insert(part.name);
      }
      const std::string name = layer_name_of(record.tensor);
      if (!records_.emplace(name, record).second) fail("{} has two layers named {}", checkpoint_.path().string(), name);
    }
    for (const Tensor& tensor : shard.file->tensors) {
      if (!packed.contains(tensor.name)) shard.ordinary.push_back(&tensor);
    }
  }
}

std::vector<std::string> PackedReader::layer_names() const {
  std::vector<std::string> names;
  for (const auto& [name, layer] : records_) names.push_back(name);
  std::ranges::sort(names, natural_less);
  return names;
}

const LayerRecord& PackedReader::record(std::string_view name) const {
  const auto found = records_.find(name);
  if (found == records_.end())
    fail("{} has no packed layer named '{}'; `nmgen inspect` lists them", checkpoint_.path().string(), name);
  return found->second;
}

PackedWeight PackedReader::weight(std::string_view name) const {
  PackedWeight weight{info(name)};
  for (const WeightPart& part : record(name).parts()) weight.*part.bytes = checkpoint_.find(part.name)->shared();
  check_weight(weight, fmt::format("{}: layer {}", checkpoint_.path().string(), name));
  return weight;
}

PackedLayer PackedReader::layer(std::string_view name) const {
  const LayerRecord& layer = record(name);
  for (const WeightPart& part : layer.parts()) verify(*checkpoint_.find(part.name));
  if (layer.bias.empty()) return {weight(name)};
  const Tensor& bias = *checkpoint_.find(layer.bias);
  verify(bias);
  return {weight(name), convert_tensor(bias, bias.shared(), layer.info.dtype)};
}

void PackedReader::verify(const Tensor& tensor) const {
  for (const PackedShard& shard : shards_) {
    if (shard.checksums.contains(&tensor)) verify_checksum(*shard.file, tensor, shard.checksums.at(&tensor));
  }
}

void PackedReader::verify(const PackedShard& shard) const {
  parallel_for(std::ssize(shard.file->tensors), [&](int64_t i) { verify(shard.file->tensors[i]); });
}

}  // namespace nmgen
