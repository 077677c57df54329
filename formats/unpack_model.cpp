#include "formats/checksums.hpp"
#include "formats/errors.hpp"
#include "formats/layer_names.hpp"
#include "formats/pack_model.hpp"
#include "formats/packed_format.hpp"
#include "formats/source_model.hpp"
#include "formats/transpose.hpp"
#include "formats/weight_check.hpp"

namespace nmgen {
namespace {

void write_layer(const Checkpoint& source, const LayerRecord& record, const SafetensorsWriter& writer) {
  const PackedWeight weight = find_packed_weight(source, record);
  check_weight(weight, fmt::format("{}: layer {}", source.path().string(), layer_name_of(record.tensor)));
  std::vector<std::byte> dense = unpack_weight(weight);
  if (record.transposed) dense = transpose(dense, record.info.n, record.info.k, record.info.dtype);
  writer.write(record.tensor, 0, dense);
  for (const WeightPart& part : record.parts()) source.find(part.name)->release();
}

WriteSummary write_unpacked(const Checkpoint& source, const std::filesystem::path& output, const Progress& progress) {
  const Checksums checksums(source);
  CheckpointWriter checkpoint(source, output, {});
  int64_t done = 0;
  const auto advance = [&](int64_t tensors) {
    if (progress) progress("Unpacking", done += tensors, std::ssize(source.tensors()));
  };
  for (const SafetensorsFile& shard : source.shards()) {
    const PackedHeader header = read_packed_header(shard);
    checksums.verify(shard);
    const std::vector<const Tensor*> copied = ordinary_tensors(shard, header);
    std::vector<TensorInfo> tensors;
    tensors.reserve(header.layers.size() + copied.size());
    for (const LayerRecord& record : header.layers) tensors.push_back(record.dense());
    for (const Tensor* tensor : copied) tensors.push_back({tensor->name, tensor->type, tensor->shape});

    const SafetensorsWriter writer = checkpoint.add_shard(shard, std::move(tensors), header.source_metadata);
    for (const LayerRecord& record : header.layers) {
      write_layer(source, record, writer);
      advance(std::ssize(record.parts()));
    }
    for (const Tensor* tensor : copied) {
      writer.copy(*tensor);
      advance(1);
    }
    writer.finish();
  }
  return checkpoint.commit();
}

WriteSummary write_decoded(const Checkpoint& source, const std::filesystem::path& output, const Progress& progress) {
  const SourceModel model(source);
  if (!model.is_encoded()) {
    fail("{} is not a packed model, nor masked, compressed or quantised; it needs no unpacking",
         source.path().string());
  }
  CheckpointWriter checkpoint(source, output, {.decodes = true});
  int64_t done = 0;
  for (const SafetensorsFile& shard : source.shards()) {
    const std::vector<const ModelTensor*> tensors = model.tensors_of(shard);
    std::vector<TensorInfo> infos;
    infos.reserve(tensors.size());
    for (const ModelTensor* tensor : tensors) infos.push_back({tensor->name, tensor->type, tensor->shape});
    const SafetensorsWriter writer = checkpoint.add_shard(shard, std::move(infos), model.metadata_of(shard));
    for (const ModelTensor* tensor : tensors) {
      tensor->write_to(writer);
      if (progress) progress("Unpacking", ++done, std::ssize(model.tensors()));
    }
    writer.finish();
  }
  return checkpoint.commit();
}

}  // namespace

WriteSummary unpack_model(const std::filesystem::path& packed, const std::filesystem::path& output,
                          const Progress& progress) {
  const Checkpoint source(packed);
  return is_packed(source) ? write_unpacked(source, output, progress) : write_decoded(source, output, progress);
}

}  // namespace nmgen
