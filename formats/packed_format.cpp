#include "formats/packed_format.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "formats/errors.hpp"
#include "formats/json.hpp"
#include "formats/layer_names.hpp"
#include "formats/permutation.hpp"

namespace nmgen {
namespace {

constexpr const char* version_key = "nmgen.version";

constexpr std::array<std::string_view, 8> layer_fields = {"n",     "k",    "dtype",      "pattern",
                                                          "quant", "bias", "transposed", "permuted"};

/// Only a guard against overflow: the tensors' shapes must bear the sizes out.
constexpr int64_t max_size = int64_t{1} << 40;

Json to_json(const LayerRecord& record) {
  const WeightInfo& info = record.info;
  Json json = {{"n", info.n}, {"k", info.k}, {"dtype", name_of(info.dtype)}, {"pattern", info.pattern.text()}};
  if (!info.quant.is_none()) json["quant"] = info.quant.text(info.dtype);
  if (!record.bias.empty()) json["bias"] = record.bias;
  if (record.transposed) json["transposed"] = true;
  if (info.permuted) json["permuted"] = true;
  return json;
}

LayerRecord to_record(const std::string& tensor, const Json& json) {
  const std::string source = "layer " + layer_name_of(tensor);
  if (!json.is_object()) fail("{} is not a JSON object", source);
  for (const auto& item : json.items()) {
    if (std::ranges::find(layer_fields, item.key()) == layer_fields.end()) {
      fail("{} has the field '{}', which this version of nmgen does not know; upgrade nmgen", source, item.key());
    }
  }
  LayerRecord record{tensor, {count_field(json, "n", max_size, source), count_field(json, "k", max_size, source)}};
  const std::string dtype = text_field(json, "dtype", source);
  const std::string pattern = text_field(json, "pattern", source);
  record.info.dtype = with_context(source, [&] { return parse_dtype(dtype); });
  record.info.pattern = with_context(source, [&] { return Pattern::parse(pattern); });
  const std::string quant = json.contains("quant") ? text_field(json, "quant", source) : "none";
  record.info.quant = with_context(source, [&] { return Quant::parse(quant, record.info.dtype); });
  if (json.contains("bias")) record.bias = text_field(json, "bias", source);
  record.transposed = flag_field(json, "transposed", false, source);
  record.info.permuted = flag_field(json, "permuted", false, source);
  if (record.info.permuted) with_context(source, [&] { require_permutable(record.info.quant); });
  return record;
}

Json json_entry(const Metadata& metadata, const std::string& key) {
  if (!metadata.contains(key)) fail("the metadata lacks '{}'; pack the model again", key);
  return parse_json_object(metadata.at(key), key);
}

const Tensor& required_tensor(const Checkpoint& checkpoint, const std::string& name) {
  const Tensor* tensor = checkpoint.find(name);
  if (tensor == nullptr)
    fail("{} lacks the tensor {}; if it is a shard, name its folder", checkpoint.path().string(), name);
  return *tensor;
}

[[noreturn]] void fail_on_mismatch(const Checkpoint& checkpoint, const Tensor& found, const TensorInfo& wanted) {
  fail("{} is damaged: tensor {} is {}, not {}; pack the model again", checkpoint.path().string(), found.name,
       found.describe(), wanted.describe());
}

SharedBytes bytes_of(const Checkpoint& checkpoint, const TensorInfo& wanted) {
  const Tensor& tensor = required_tensor(checkpoint, wanted.name);
  if (tensor != wanted) fail_on_mismatch(checkpoint, tensor, wanted);
  return tensor.shared();
}

}  // namespace

std::vector<WeightPart> LayerRecord::parts() const {
  std::vector<WeightPart> named = parts_of(info);
  for (WeightPart& part : named) part.name = tensor + '.' + part.name;
  return named;
}

TensorInfo LayerRecord::dense() const {
  return {tensor, tensor_type(info.dtype), transposed ? std::vector{info.k, info.n} : std::vector{info.n, info.k}};
}

Metadata to_metadata(const PackedHeader& header) {
  Json layers = Json::object();
  for (const LayerRecord& record : header.layers) layers[record.tensor] = to_json(record);
  return {{"format", "nmgen"},
          {version_key, std::to_string(packed_format_version)},
          {packed_layers_key, layers.dump()},
          {packed_source_key, Json(header.source_metadata).dump()}};
}

PackedHeader read_packed_header(const SafetensorsFile& file) {
  const std::string path = file.path.string();
  if (!is_packed(file)) fail("{} is not a packed model; make one with `nmgen pack`", path);
  if (const std::string& version = file.metadata.at(version_key); version != std::to_string(packed_format_version)) {
    fail("{} has version {} of the packed format, and this nmgen reads version {}; upgrade nmgen", path, version,
         packed_format_version);
  }
  return with_context(path, [&] {
    PackedHeader header{.source_metadata = text_map(json_entry(file.metadata, packed_source_key), packed_source_key)};
    const Json layers = json_entry(file.metadata, packed_layers_key);
    for (const auto& item : layers.items()) header.layers.push_back(to_record(item.key(), item.value()));
    return header;
  });
}

std::vector<const Tensor*> ordinary_tensors(const SafetensorsFile& shard, const PackedHeader& header) {
  std::set<std::string> packed;
  for (const LayerRecord& record : header.layers) {
    for (const WeightPart& part : record.parts()) packed.insert(part.name);
  }
  std::vector<const Tensor*> tensors;
  for (const Tensor& tensor : shard.tensors) {
    if (!packed.contains(tensor.name)) tensors.push_back(&tensor);
  }
  return tensors;
}

bool is_packed(const SafetensorsFile& file) { return file.metadata.contains(version_key); }

bool is_packed(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.shards(), [](const SafetensorsFile& shard) { return is_packed(shard); });
}

PackedWeight find_packed_weight(const Checkpoint& checkpoint, const LayerRecord& record) {
  const WeightInfo& info = record.info;
  if (!record.bias.empty()) {
    const Tensor& bias = required_tensor(checkpoint, record.bias);
    const TensorInfo wanted{record.bias, tensor_type(bias.dtype().value_or(info.dtype)), {info.n}};
    if (bias != wanted) fail_on_mismatch(checkpoint, bias, wanted);
  }
  PackedWeight weight{info};
  for (const WeightPart& part : record.parts()) weight.*part.bytes = bytes_of(checkpoint, part);
  return weight;
}

}  // namespace nmgen
