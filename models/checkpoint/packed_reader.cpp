#include "models/checkpoint/packed_reader.hpp"

#include "formats/weight/check.hpp"
#include "formats/weight/conversion.hpp"
#include "models/checkpoint/packed_format.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace nmgen {

struct PackedReader::State {
  struct Layer {
    PackedWeight weight;
    const Tensor* bias;
    std::vector<const Tensor*> tensors;  ///< The bias too.
  };

  explicit State(const std::filesystem::path& path) : checkpoint(path), checksums(checkpoint) {
    for (const SafetensorsFile& shard : checkpoint.shards()) {
      for (const LayerRecord& record : read_packed_header(shard).layers) {
        const std::string name = layer_name_of(record.tensor);
        Layer layer{find_packed_weight(checkpoint, record),
                    record.bias.empty() ? nullptr : checkpoint.find(record.bias)};
        for (const WeightPart& part : record.parts()) layer.tensors.push_back(checkpoint.find(part.name));
        if (layer.bias != nullptr) layer.tensors.push_back(layer.bias);
        if (!layers.emplace(name, std::move(layer)).second) fail("{} has two layers named {}", path.string(), name);
      }
    }
  }

  const Layer& at(std::string_view name) const {
    const auto found = layers.find(name);
    if (found == layers.end()) {
      fail("{} has no packed layer named '{}'; `nmgen inspect` lists them", checkpoint.path().string(), name);
    }
    return found->second;
  }

  Checkpoint checkpoint;
  Checksums checksums;
  std::map<std::string, Layer, std::less<>> layers;
};

PackedReader::PackedReader(const std::filesystem::path& path) : state_(std::make_shared<const State>(path)) {}

std::vector<std::string> PackedReader::layer_names() const {
  std::vector<std::string> names;
  for (const auto& [name, layer] : state_->layers) names.push_back(name);
  std::ranges::sort(names, natural_less);
  return names;
}

WeightInfo PackedReader::info(std::string_view name) const { return state_->at(name).weight.info; }

PackedLayer PackedReader::layer(std::string_view name) const {
  const auto& [weight, bias, tensors] = state_->at(name);
  for (const Tensor* tensor : tensors) state_->checksums.verify(*tensor);
  check_weight(weight, fmt::format("{}: layer {}", state_->checkpoint.path().string(), name));
  return {weight, bias == nullptr ? SharedBytes{} : convert_tensor(*bias, bias->shared(), weight.info.dtype)};
}

}  // namespace nmgen
