#include "models/layers/tensor_parallel.hpp"

#include "formats/weight/slicing.hpp"
#include "models/layers/head.hpp"
#include "models/layers/names.hpp"
#include "support/errors.hpp"
#include "support/integers.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

std::optional<IndexRange> equal_part(int64_t size, int64_t index, int64_t parts) {
  if (size % parts != 0) return std::nullopt;
  return IndexRange{size / parts * index, size / parts * (index + 1)};
}

/// vLLM pads the vocabulary before it divides it. The padding is no part of a weight.
std::optional<IndexRange> words_on_gpu(int64_t words, int rank, int gpus) {
  constexpr int64_t padding_step = 64;
  const std::optional<IndexRange> part = equal_part(round_up(words, padding_step), rank, gpus);
  if (!part) return part;
  return IndexRange{std::min(part->first, words), std::min(part->end, words)};
}

/// Where there are more GPUs than key and value heads, several GPUs hold a copy of each.
std::optional<IndexRange> outputs_on_gpu(const ModelLayer& layer, const AttentionSizes& attention, int rank, int gpus) {
  const auto [hidden, heads, key_heads] = attention;
  const int64_t n = layer.info.n;
  if (is_language_head(layer.name)) return words_on_gpu(n, rank, gpus);
  if (layer.info.k == hidden && key_heads > 0 && key_heads < gpus && gpus % key_heads == 0) {
    const std::string_view name = name_parts(layer.name).back();
    if (is_one_of(name, {"k_proj", "v_proj", "wk", "wv"})) return equal_part(n, rank / (gpus / key_heads), key_heads);
    if (name == "qkv_proj") return IndexRange{0, n / (heads + 2 * key_heads) * (heads / gpus + 2)};
  }
  return equal_part(n, rank, gpus);
}

}  // namespace

std::vector<ModelLayer> parts_on_gpu(const ModelLayer& layer, const AttentionSizes& attention, int rank, int gpus) {
  if (is_replicated(layer.name)) return {layer};
  const WeightInfo& info = layer.info;
  const bool has_partners = fusion_with(layer.name).has_value();
  const bool begins = has_partners || begins_block(layer.name) || is_language_head(layer.name);
  std::vector<ModelLayer> parts;
  const auto add = [&](std::optional<IndexRange> rows, std::optional<IndexRange> columns) {
    if (!rows || !columns || rows->first == rows->end) return;
    const WeightShard shard = covering_shard(info, *rows, *columns);
    WeightInfo& part = parts.emplace_back(layer).info;
    part.n = shard.rows.end - shard.rows.first;
    part.k = shard.columns.end - shard.columns.first;
    if (has_partners && part.quant.scales == ScaleShape::tensor) part.quant.scales = ScaleShape::channel;
  };
  if (!ends_block(layer.name)) add(outputs_on_gpu(layer, attention, rank, gpus), IndexRange{0, info.k});
  if (!begins) add(IndexRange{0, info.n}, equal_part(info.k, rank, gpus));
  if (parts.empty()) {
    fail(
        "--tp {} cannot split {}, since its {} {} do not make {} equal parts; leave it out with --skip, and name its "
        "part with --shape",
        gpus, layer.name, begins ? info.n : info.k, begins ? "outputs" : "inputs", gpus);
  }
  return parts;
}

}  // namespace nmgen
