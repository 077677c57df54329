#include "models/pack/pack_model.hpp"

#include "compress/detection.hpp"
#include "compress/quantise.hpp"
#include "formats/weight/conversion.hpp"
#include "formats/weight/unstructured.hpp"
#include "models/import/expert_stacks.hpp"
#include "models/layers/fusion.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

namespace fs = std::filesystem;

struct LayerJob {
  SourceLayer* layer = nullptr;
  CompressOptions options;
  LayerReport report;
};

/// By the layer's name.
using Jobs = std::map<std::string, LayerJob>;

/// Whether a quant is static does not depend on the dtype.
Quant in_any_dtype(const std::optional<std::string>& quant) {
  return Quant::parse(quant.value_or("none"), DType::bf16);
}

/// A static one, if any layer may be given one.
Quant quant_to_scale(const ModelChoice& choice) {
  for (const QuantRule& rule : choice.quant_rules) {
    if (const Quant quant = in_any_dtype(rule.value); quant.static_activations) return quant;
  }
  return in_any_dtype(choice.quant);
}

/// Throws if there are none.
LayerSelection selected_layers(const SourceModel& model, const PackOptions& options, const Progress& progress) {
  ModelChoice choice = options.model;
  const bool prunes_all = std::ranges::any_of(options.prune, &PruneRule::is_default) &&
                          std::ranges::none_of(options.prune, &Pattern::is_dense, &PruneRule::value);
  if (prunes_all && !choice.pattern) choice.pattern = Pattern{};  // No layer's own pattern need be found.
  LayerSelection selection = select_layers(model, choice, progress);
  if (selection.layers.empty()) {
    fail("nothing to pack: no layer of {} is selected; `nmgen inspect` says why, and --only selects by name",
         model.checkpoint().path().string());
  }
  for (const SourceLayer& layer : selection.layers) {
    if (!options.permute || layer.is_head || layer.codes() == nullptr) continue;
    fail(
        "{} is quantised already, so its columns cannot be reordered; leave out --permute, or decode the model first "
        "with `nmgen unpack`",
        layer.name);
  }
  return selection;
}

void search_for_permutation(const std::vector<std::string>& sharers, Jobs& jobs) {
  std::vector<DenseRows> weights;
  for (const std::string& name : sharers) {
    const LayerJob& job = jobs.at(name);
    with_context(name, [&] { require_permutable(job.layer->info.quant); });
    DenseRows& rows = weights.emplace_back(job.layer->rows());
    if (rows.decode) rows = rows.slice(0, rows.info.n);  // The search reads them many times.
    rows.info.pattern = job.options.prune.value();
  }
  const FoundPermutation found = search_permutation(weights);
  for (size_t i = 0; i < sharers.size(); ++i) {
    LayerJob& job = jobs.at(sharers[i]);
    job.options.permutation = found.permutation;
    job.report.permuting = found.kept[i];
    job.layer->info.permuted = !found.permutation.empty();
    job.layer->weight->release();
  }
}

/// A search that gains nothing leaves its layers as they were.
void permute_all_or_none(std::span<SourceLayer* const> experts, Jobs& jobs) {
  if (std::ranges::none_of(experts, [](const SourceLayer* layer) { return layer->info.permuted; })) return;
  for (SourceLayer* layer : experts) {
    LayerJob& job = jobs.at(layer->name);
    if (layer->info.permuted || !job.options.prune) continue;
    job.options.permutation = identity_permutation(layer->info.k);
    layer->info.permuted = true;
  }
}

void warn_of_split_mixtures(std::vector<SourceLayer>& layers) {
  for (const std::vector<SourceLayer*>& members : projections_among(layers)) {
    const SourceLayer& first = *members.front();
    const auto odd =
        std::ranges::find_if(members, [&](const SourceLayer* one) { return one->info.pattern != first.info.pattern; });
    if (odd == members.end()) continue;
    return warn(
        fmt::format("{} is {} and {} is {}, so no one kernel runs their mixture; give one pattern to all its gates and "
                    "up projections, and one to its down projections",
                    first.name, first.info.pattern.text(), (*odd)->name, (*odd)->info.pattern.text()));
  }
}

/// Applies the rules of pruning and any search, and leaves only the layers that will be packed, with their final infos.
Jobs plan_jobs(const Checkpoint& source, LayerSelection& selection, const PackOptions& options,
               const Progress& progress) {
  std::vector<std::string> names;
  for (const SourceLayer& layer : selection.layers) {
    if (!layer.is_head) names.push_back(layer.name);
  }
  const std::map<std::string, Pattern> prunes = prune_patterns(options.prune, names, "--prune");
  for (SourceLayer& layer : selection.layers) {
    if (!prunes.contains(layer.name)) continue;
    const Pattern& prune = prunes.at(layer.name);
    layer.info.pattern = named_pattern(layer.info, options.model.pattern.value_or(prune), prune, {});
  }
  skip_dense_layers(selection);
  if (selection.layers.empty()) {
    fail("nothing to pack: every selected layer of {} is dense; to prune them, add --prune 2:4, or name a --quant",
         source.path().string());
  }

  warn_of_split_mixtures(selection.layers);

  Jobs jobs;
  std::vector<ModelLayer> pruned;
  for (SourceLayer& layer : selection.layers) {
    LayerJob& job = jobs[layer.name] = {&layer, {}, {layer.name}};
    if (!layer.is_head && in_any_dtype(options.model.quant_of(layer.name)).static_activations)
      job.options.input_scale = options.input_scale;
    if (!prunes.contains(layer.name)) continue;
    job.options.prune = pruned.emplace_back(ModelLayer{layer.name, layer.info}).info.pattern = prunes.at(layer.name);
  }
  if (!options.permute) return jobs;
  const auto searches = permutation_sharers(pruned);
  StepCounter counter{progress, "Permuting", std::ssize(searches)};
  for (const std::vector<std::string>& sharers : searches) {
    search_for_permutation(sharers, jobs);
    counter.advance();
  }
  for (const std::vector<SourceLayer*>& members : projections_among(selection.layers))
    permute_all_or_none(members, jobs);
  return jobs;
}

OutputPiece packed_piece(LayerJob& job) {
  const std::vector<WeightPart> parts = job.layer->record().parts();
  return {{parts.begin(), parts.end()}, [&job, parts](const SafetensorsWriter& writer) {
            const WriteSlab write = [&](int64_t first_row, const PackedWeight& slab) {
              for (const WeightPart& part : parts) {
                if (part.is_written_from(first_row))
                  writer.write(part.name, part.offset_of(first_row), (slab.*part.bytes).bytes);
              }
            };
            // Where an unstructured row lies depends on all those before it.
            const bool is_whole = job.layer->info.pattern.is_unstructured;
            const Compressed result = job.layer->compress(job.options, is_whole ? WriteSlab() : write);
            if (is_whole) write(0, to_stored(result.weight, job.layer->name));
            if (job.options.prune) job.report.pruning = result.pruning;
            if (!job.layer->info.quant.is_none() && job.layer->codes() == nullptr)
              job.report.quantising = result.quantising;
          }};
}

/// The tensor as an ordinary checkpoint has it, in `dtype` if one is given.
OutputPiece plain_piece(const ModelTensor& tensor, std::optional<DType> dtype = {}) {
  return {{{tensor.name, dtype ? tensor_type(*dtype) : tensor.type, tensor.shape}},
          [&tensor, dtype](const SafetensorsWriter& writer) {
            if (tensor.form.empty() && !dtype) return writer.copy(*tensor.parts.front());
            writer.write(tensor.name, 0, (dtype ? convert_tensor(tensor, tensor.read(), *dtype) : tensor.read()).bytes);
            tensor.release();
          }};
}

/// A loader casts the other parameters to the config's dtype too. Masks may well become infinite.
void require_fp16_range(const SourceModel& model, const std::multimap<const ModelTensor*, LayerJob*>& weights) {
  for (const auto& [name, tensor] : model.tensors()) {
    const bool is_cast = tensor.dtype().value_or(DType::fp16) != DType::fp16 && !weights.contains(&tensor);
    if (!is_cast || name.find("mask") != std::string::npos) continue;
    convert_tensor(tensor, tensor.read(), DType::fp16);
    tensor.release();
  }
}

OutputPiece unpacked_piece(const PackedReader& source, const LayerRecord& record) {
  return {{record.dense()},
          [&](const SafetensorsWriter& writer) {
            std::vector<std::byte> dense = unpack_weight(source.weight(layer_name_of(record.tensor)));
            if (record.transposed) dense = transpose(dense, record.info.n, record.info.k, record.info.dtype);
            writer.write(record.tensor, 0, dense);
            for (const WeightPart& part : record.parts()) source.checkpoint().find(part.name)->release();
          },
          std::ssize(record.parts())};
}

OutputPiece restacked_piece(const PackedReader& source, const std::vector<std::vector<LayerRecord>>& experts) {
  const LayerRecord& first = experts.front().front();
  TensorInfo stack = first.dense();
  stack.name = first.stack;
  stack.shape[first.transposed ? 1 : 0] *= std::ssize(experts.front());
  const int64_t expert_bytes = stack.size_in_bytes();
  stack.shape.insert(stack.shape.begin(), std::ssize(experts));
  return {{stack},
          [&, expert_bytes](const SafetensorsWriter& writer) {
            std::vector<std::byte> bytes(expert_bytes);
            for (int64_t expert = 0; expert < std::ssize(experts); ++expert) {
              for (const LayerRecord& record : experts[expert]) {  // It may be in another shard.
                put_in_stack(record, unpack_weight(source.verified_weight(layer_name_of(record.tensor))), bytes);
                for (const WeightPart& part : record.parts()) source.checkpoint().find(part.name)->release();
              }
              writer.write(first.stack, expert * expert_bytes, bytes);
            }
          },
          std::ssize(experts) * std::ssize(experts.front()) * std::ssize(first.parts())};
}

WriteSummary write_unpacked(const PackedReader& source, const fs::path& output, const Progress& progress) {
  CheckpointWriter checkpoint(source.checkpoint(), output, {});
  StepCounter counter{progress, "Unpacking", std::ssize(source.checkpoint().tensors())};
  for (const PackedShard& shard : source.shards()) {
    source.verify(shard);
    std::vector<OutputPiece> pieces;
    pieces.reserve(shard.header.layers.size() + shard.ordinary.size());
    for (const LayerRecord& record : shard.header.layers) {
      if (record.stack.empty()) {
        pieces.push_back(unpacked_piece(source, record));
      } else if (const auto& experts = source.stacks().at(record.stack); record == experts.front().front()) {
        pieces.push_back(restacked_piece(source, experts));
      }
    }
    for (const Tensor* tensor : shard.ordinary) {
      pieces.push_back({{*tensor}, [tensor](const SafetensorsWriter& writer) { writer.copy(*tensor); }});
    }
    checkpoint.write_shard(*shard.file, shard.header.source_metadata, pieces, counter);
  }
  return checkpoint.commit();
}

WriteSummary write_decoded(const Checkpoint& source, const fs::path& output, const Progress& progress) {
  const SourceModel model(source);
  if (!model.is_encoded()) {
    fail("{} is not a packed model, nor masked, compressed or quantised; it needs no unpacking",
         source.path().string());
  }
  CheckpointWriter checkpoint(source, output, {.decodes = true});
  StepCounter counter{progress, "Unpacking", std::ssize(model.tensors())};
  for (const SafetensorsFile& shard : source.shards()) {
    std::vector<OutputPiece> pieces;
    for (const ModelTensor* tensor : model.tensors_of(shard)) pieces.push_back(plain_piece(*tensor));
    checkpoint.write_shard(shard, model.metadata_of(shard), pieces, counter);
  }
  return checkpoint.commit();
}

}  // namespace

PackReport pack_model(const PackOptions& options, const Progress& progress) {
  if (is_config(options.model.path)) {
    fail("{} holds no weights; name the checkpoint's file or folder", options.model.path.string());
  }
  check_input_scale(quant_to_scale(options.model), options.input_scale);
  const Checkpoint source(options.model.path);
  if (is_packed(source)) fail("{} is packed already; unpack it first", source.path().string());
  const SourceModel model(source, options.model.dtype);
  CheckpointWriter output(source, options.output, {.is_packed = true, .decodes = model.is_encoded()});

  LayerSelection selection = selected_layers(model, options, progress);
  Jobs jobs = plan_jobs(source, selection, options, progress);

  std::multimap<const ModelTensor*, LayerJob*> weights;  // A tensor may be a stack, or a tied head too.
  std::set<const ModelTensor*> biases;
  for (const SourceLayer& layer : selection.layers) {
    model.require_no_other_parts(layer.name);
    weights.emplace(model.find(layer.holder()), &jobs.at(layer.name));
    biases.insert(layer.bias);
  }
  const std::optional<DType> dtype = options.model.dtype;
  if (dtype == DType::fp16 && source.is_folder()) require_fp16_range(model, weights);

  StepCounter counter{progress, "Packing", std::ssize(model.tensors())};
  for (const SafetensorsFile& shard : source.shards()) {
    PackedHeader header{.source_metadata = model.metadata_of(shard)};
    std::vector<OutputPiece> pieces;
    for (const ModelTensor* tensor : model.tensors_of(shard)) {
      bool stays = true;
      for (auto [found, end] = weights.equal_range(tensor); found != end; ++found) {
        header.layers.push_back(found->second->layer->record());
        pieces.push_back(packed_piece(*found->second));
        pieces.back().steps = 0;
        stays &= found->second->layer->is_untied();
      }
      if (stays) pieces.push_back(plain_piece(*tensor, biases.contains(tensor) ? dtype : std::nullopt));
      pieces.back().steps = 1;  // For the tensor, however many layers it holds.
    }
    output.write_shard(shard, to_metadata(header), pieces, counter);
  }

  PackReport report{survey_of(selection), output.commit(dtype)};
  for (const SourceLayer& layer : selection.layers) report.layers.push_back(jobs.at(layer.name).report);
  return report;
}

WriteSummary unpack_model(const fs::path& packed, const fs::path& output, const Progress& progress) {
  Checkpoint source(packed);
  return is_packed(source) ? write_unpacked(PackedReader(std::move(source)), output, progress)
                           : write_decoded(source, output, progress);
}

}  // namespace nmgen
