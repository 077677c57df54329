#include "models/pack/layer_writer.hpp"

#include <numeric>

#include "formats/weight/conversion.hpp"
#include "models/layers/names.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

using Sharers = std::vector<SourceLayer*>;

/// The pruned layers, each alone or with its up projection.
std::vector<Sharers> sharers_of_permutations(std::vector<SourceLayer>& layers, const ModelPruning& pruning) {
  std::vector<Sharers> all;
  std::set<const SourceLayer*> paired;
  for (SourceLayer& layer : layers) {  // Their natural order puts a gate first.
    const Pattern& pattern = pruning.at(layer.name).pattern;
    if (pattern.is_dense() || paired.contains(&layer)) continue;
    all.push_back({&layer});
    const auto up = std::ranges::find(layers, up_projection_of(layer.name), &SourceLayer::name);
    if (up == layers.end() || up->info != layer.info || pruning.at(up->name).pattern != pattern) continue;
    all.back().push_back(&*up);
    paired.insert(&*up);
  }
  return all;
}

void search_for(const Sharers& layers, ModelPruning& pruning) {
  std::vector<SharedBytes> matrices;
  std::vector<DenseRows> weights;
  for (const SourceLayer* layer : layers) {
    with_context(layer->name, [&] { require_permutable(layer->info.quant); });
    const WeightInfo info{layer->info.n, layer->info.k, layer->source_dtype(), pruning.at(layer->name).pattern};
    weights.push_back({matrices.emplace_back(layer->matrix()).bytes, info, layer->weight->name});
  }
  const FoundPermutation found = search_permutation(weights);
  for (size_t i = 0; SourceLayer * layer : layers) {
    pruning.at(layer->name).permutation = found.permutation;
    pruning.at(layer->name).kept = found.kept[i++];
    layer->info.permuted = !found.permutation.empty();
    layer->weight->release();
  }
}

PackedWeight prune_and_pack(const DenseRows& rows, const Pattern& prune) {
  if (prune.is_dense()) return pack_rows(rows, occupied_grains);
  if (prune == rows.info.pattern) return pack_rows(rows, largest_grains);
  DenseRows to_prune = rows;
  to_prune.info.pattern = prune;
  const std::vector<std::byte> pruned = unpack_weight(pack_rows(to_prune, largest_grains));
  return pack_rows({pruned, rows.info, rows.name, rows.first_row}, occupied_grains);
}

/// A layer in slabs of rows. A thread takes one all the way to the file, so that writing overlaps packing and buffers
/// stay in cache.
class Slabs {
 public:
  Slabs(const SourceLayer& layer, const LayerPruning& pruning, std::optional<float> input_scale)
      : layer_(layer),
        pruning_(pruning),
        input_scale_(input_scale),
        rows_(round_up(ceil_div(slab_weights, layer.info.k),
                       std::lcm(row_step(layer.info), pruning.pattern.grain_rows))) {
    if (layer.codes() != nullptr) return;
    source_ = layer.rows();
    if (layer.info.quant.scales == ScaleShape::tensor) whole_range_ = find_whole_range();
  }

  int64_t count() const { return ceil_div(layer_.info.n, rows_); }
  int64_t first_row(int64_t index) const { return std::min(layer_.info.n, index * rows_); }

  /// Sets `losses` to what the slab lost.
  PackedWeight finish(int64_t index, LayerLosses& losses) const {
    const int64_t first = first_row(index);
    if (const CodedMatrix* codes = layer_.codes()) {
      return codes->pack(first, first_row(index + 1), layer_.info, pruning_.pattern, input_scale_, losses.pruning);
    }
    Quantised slab = quantise(pack(index, losses.pruning), layer_.info.quant,
                              {layer_.weight->name, input_scale_, first, whole_range_});
    losses.quantising = slab.loss;
    return std::move(slab.weight);
  }

 private:
  static constexpr int64_t slab_weights = 1 << 18;

  /// In the layer's dtype, and not yet quantised.
  PackedWeight pack(int64_t index, PruneLoss& loss) const {
    const int64_t first = first_row(index);
    const int64_t end = first_row(index + 1);
    SharedBytes values = source_.read(first, end);
    if (!pruning_.permutation.empty()) {
      values = SharedBytes::own(permute_columns(values.bytes, layer_.source_dtype(), pruning_.permutation));
    }
    const WeightInfo info{end - first, layer_.info.k, layer_.source_dtype(), layer_.info.pattern};
    const DenseRows rows{values.bytes, info, layer_.weight->name, first};
    const PackedWeight packed = with_permutation(prune_and_pack(rows, pruning_.pattern), pruning_.permutation);
    if (!pruning_.pattern.is_dense()) loss = PruneLoss::between(values.bytes, packed.values.bytes, info.dtype);
    return convert_weight(packed, layer_.info.dtype, rows.name, first);
  }

  /// Packs every slab just to look at it.
  ValueRange find_whole_range() const {
    std::vector<ValueRange> ranges(count());
    parallel_for(count(), [&](int64_t index) {
      PruneLoss unused;
      ranges[index] = value_range(pack(index, unused), layer_.weight->name, first_row(index));
    });
    ValueRange whole;
    for (const ValueRange& range : ranges) whole.include(range);
    return whole;
  }

  const SourceLayer& layer_;
  const LayerPruning& pruning_;
  std::optional<float> input_scale_;
  int64_t rows_;
  WeightRows source_;
  ValueRange whole_range_;
};

/// Calls `write(part, offset, bytes)` from several threads, until every part is covered.
template <class Write>
LayerLosses pack_in_slabs(const SourceLayer& layer, const LayerPruning& pruning, std::optional<float> input_scale,
                          Write write) {
  const std::vector<WeightPart> parts = parts_of(layer.info);
  const Slabs slabs(layer, pruning, input_scale);
  std::vector<LayerLosses> losses(slabs.count());
  parallel_for(slabs.count(), [&](int64_t index) {
    const PackedWeight slab = slabs.finish(index, losses[index]);
    for (const WeightPart& part : parts) {
      if (part.rows_covered == 0 && index > 0) continue;
      write(part, part.offset_of(slabs.first_row(index)), (slab.*part.bytes).bytes);
    }
  });
  layer.weight->release();
  LayerLosses total;
  for (const auto& [pruned, quantised] : losses) {
    total.pruning.add(pruned);
    total.quantising.add(quantised);
  }
  return total;
}

}  // namespace

ModelPruning plan_pruning(std::vector<SourceLayer>& layers, const PackOptions& options, const Progress& progress) {
  std::vector<std::string> names(layers.size());
  std::ranges::transform(layers, names.begin(), &SourceLayer::name);
  ModelPruning pruning;
  for (size_t i = 0; const Pattern& pattern : prune_patterns(options.prune, names)) {
    SourceLayer& layer = layers[i++];
    pruning[layer.name].pattern = pattern;
    if (!pattern.is_dense()) layer.info.pattern = options.model.pattern.value_or(pattern);
  }
  if (!options.permute) return pruning;

  const std::vector<Sharers> searches = sharers_of_permutations(layers, pruning);
  for (int64_t done = 0; const Sharers& sharers : searches) {
    search_for(sharers, pruning);
    if (progress) progress("Permuting", ++done, std::ssize(searches));
  }
  return pruning;
}

LayerRecord record_of(const SourceLayer& layer) {
  return {layer.weight->name, layer.info, layer.bias == nullptr ? "" : layer.bias->name, layer.transposed};
}

LayerLosses write_layer(const SourceLayer& layer, const LayerPruning& pruning, std::optional<float> input_scale,
                        const SafetensorsWriter& writer) {
  return pack_in_slabs(layer, pruning, input_scale,
                       [&](const WeightPart& part, int64_t offset, std::span<const std::byte> bytes) {
                         writer.write(layer.weight->name + '.' + part.name, offset, bytes);
                       });
}

PackedWeight pack_layer(const SourceLayer& layer) {
  const std::vector<WeightPart> parts = parts_of(layer.info);
  std::map<std::string, std::vector<std::byte>> buffers;
  for (const WeightPart& part : parts) buffers[part.name].resize(part.size_in_bytes());
  pack_in_slabs(layer, {}, {}, [&](const WeightPart& part, int64_t offset, std::span<const std::byte> bytes) {
    std::copy_n(bytes.data(), bytes.size(), buffers.at(part.name).data() + offset);
  });
  PackedWeight weight{layer.info};
  for (const WeightPart& part : parts) weight.*part.bytes = SharedBytes::own(std::move(buffers.at(part.name)));
  return weight;
}

}  // namespace nmgen
