#include "models/pack/pack_model.hpp"

#include "formats/weight/check.hpp"
#include "formats/weight/conversion.hpp"
#include "models/pack/layer_writer.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

/// The tensors that change. All others are written as an ordinary checkpoint has them.
struct Changes {
  std::map<const ModelTensor*, const SourceLayer*> weights;
  std::map<const ModelTensor*, DType> biases;
};

Changes changes_for(std::span<const SourceLayer> layers, std::optional<DType> dtype) {
  Changes changes;
  for (const SourceLayer& layer : layers) {
    changes.weights[layer.weight] = &layer;
    if (layer.bias != nullptr && dtype) changes.biases[layer.bias] = *dtype;
  }
  return changes;
}

SafetensorsWriter start_shard(CheckpointWriter& output, const SourceModel& model, const SafetensorsFile& shard,
                              const Changes& changes) {
  PackedHeader header{.source_metadata = model.metadata_of(shard)};
  std::vector<TensorInfo> tensors;
  for (const ModelTensor* tensor : model.tensors_of(shard)) {
    if (changes.weights.contains(tensor)) {
      const LayerRecord& record = header.layers.emplace_back(record_of(*changes.weights.at(tensor)));
      for (const WeightPart& part : record.parts()) tensors.push_back({part.name, part.type, part.shape});
    } else {
      const bool converts = changes.biases.contains(tensor);
      tensors.push_back(
          {tensor->name, converts ? tensor_type(changes.biases.at(tensor)) : tensor->type, tensor->shape});
    }
  }
  return output.add_shard(shard, tensors, with_blank_checksums(to_metadata(header), tensors));
}

/// A loader casts the other parameters to the config's dtype too. Masks may well become infinite.
void require_fp16_range(const SourceModel& model, const Changes& changes) {
  for (const auto& [name, tensor] : model.tensors()) {
    const bool is_cast = tensor.dtype().value_or(DType::fp16) != DType::fp16 && !changes.weights.contains(&tensor);
    if (!is_cast || name.find("mask") != std::string::npos) continue;
    convert_tensor(tensor, tensor.read(), DType::fp16);
    tensor.release();
  }
}

/// Throws if there are none.
LayerSelection selected_layers(const SourceModel& model, const PackOptions& options, const Progress& progress) {
  ModelChoice choice = options.model;
  const bool prunes_all = std::ranges::any_of(options.prune, &PruneRule::is_default) &&
                          std::ranges::none_of(options.prune, &Pattern::is_dense, &PruneRule::pattern);
  if (prunes_all && !choice.pattern) choice.pattern = Pattern{};  // No layer's own pattern need be found.
  LayerSelection selection = select_layers(model, choice, progress);
  if (selection.layers.empty()) {
    fail("nothing to pack: no layer of {} is selected; `nmgen inspect` says why, and --only selects by name",
         model.checkpoint().path().string());
  }
  for (const SourceLayer& layer : selection.layers) {
    if (!options.permute || layer.codes() == nullptr) continue;
    fail(
        "{} is quantised already, so its columns cannot be reordered; leave out --permute, or decode the model first "
        "with `nmgen unpack`",
        layer.name);
  }
  return selection;
}

/// Leaves the layers that are sparse or are to be quantised. Throws if there are none.
void skip_dense_layers(const Checkpoint& source, LayerSelection& selection) {
  const auto is_dense = [](const SourceLayer& layer) { return stays_as_it_is(layer.info); };
  for (const SourceLayer& layer : selection.layers) {
    if (is_dense(layer))
      selection.skipped.push_back({layer.name, {layer.info.n, layer.info.k}, "dense, so it gains nothing"});
  }
  std::erase_if(selection.layers, is_dense);
  if (selection.layers.empty()) {
    fail("nothing to pack: every selected layer of {} is dense; to prune them, add --prune 2:4, or name a --quant",
         source.path().string());
  }
}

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

PackReport pack_model(const PackOptions& options, const Progress& progress) {
  if (is_config(options.model.path)) {
    fail("{} holds no weights; name the checkpoint's file or folder", options.model.path.string());
  }
  // Whether a quant is static does not depend on the dtype.
  check_input_scale(Quant::parse(options.model.quant.value_or("none"), DType::bf16), options.input_scale);
  const Checkpoint source(options.model.path);
  if (is_packed(source)) fail("{} is packed already; unpack it first", source.path().string());
  const SourceModel model(source, options.model.dtype);
  CheckpointWriter output(source, options.output, {.is_packed = true, .decodes = model.is_encoded()});
  LayerSelection selection = selected_layers(model, options, progress);
  const ModelPruning pruning = plan_pruning(selection.layers, options, progress);
  skip_dense_layers(source, selection);
  for (const SourceLayer& layer : selection.layers) model.require_no_other_parts(layer.name);
  const Changes changes = changes_for(selection.layers, options.model.dtype);
  if (options.model.dtype == DType::fp16 && source.is_folder()) require_fp16_range(model, changes);

  std::map<const ModelTensor*, LayerLosses> losses;
  int64_t done = 0;
  for (const SafetensorsFile& shard : source.shards()) {
    const SafetensorsWriter writer = start_shard(output, model, shard, changes);
    for (const ModelTensor* tensor : model.tensors_of(shard)) {
      if (changes.weights.contains(tensor)) {
        const SourceLayer& layer = *changes.weights.at(tensor);
        losses[tensor] = write_layer(layer, pruning.at(layer.name), options.input_scale, writer);
      } else if (changes.biases.contains(tensor)) {
        writer.write(tensor->name, 0, convert_tensor(*tensor, tensor->read(), changes.biases.at(tensor)).bytes);
      } else {
        tensor->write_to(writer);
      }
      if (progress) progress("Packing", ++done, std::ssize(model.tensors()));
    }
    fill_checksums(writer);
    writer.finish();
  }
  PackReport report{survey_of(selection), output.commit(options.model.dtype)};
  for (const SourceLayer& layer : selection.layers) {
    const bool was_rounded = !layer.info.quant.is_none() && layer.codes() == nullptr;
    if (was_rounded) report.losses.push_back({layer.name, losses.at(layer.weight).quantising.relative()});
    if (!pruning.at(layer.name).pattern.is_dense())
      report.pruned.push_back({layer.name, losses.at(layer.weight).pruning});
    if (const auto& kept = pruning.at(layer.name).kept) report.kept.push_back({layer.name, *kept});
  }
  return report;
}

WriteSummary unpack_model(const std::filesystem::path& packed, const std::filesystem::path& output,
                          const Progress& progress) {
  const Checkpoint source(packed);
  return is_packed(source) ? write_unpacked(source, output, progress) : write_decoded(source, output, progress);
}

}  // namespace nmgen
