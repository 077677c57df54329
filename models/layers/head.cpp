#include "models/layers/head.hpp"

#include <algorithm>

#include "models/checkpoint/config.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

bool is_outside_blocks_and_named(std::string_view layer, Words names) {
  const std::vector<std::string_view> parts = name_parts(layer);
  return is_one_of(parts.back(), names) && std::ranges::none_of(parts, is_number);
}

bool is_token_embedding(std::string_view layer) {
  return is_outside_blocks_and_named(
      layer, {"embed_tokens", "embed", "wte", "word_embeddings", "shared", "embed_in", "embeddings", "tok_embeddings"});
}

}  // namespace

bool is_language_head(std::string_view layer) {
  return is_one_of(layer, {"output", "head"}) ||
         is_outside_blocks_and_named(layer, {"lm_head", "embed_out", "output_layer"});
}

Head find_head(const std::vector<std::string>& matrices, const std::filesystem::path& config) {
  std::vector<Head> heads;
  std::vector<Head> tied;
  for (const std::string& tensor : matrices) {
    const std::string layer = layer_name_of(tensor);
    if (is_language_head(layer)) heads.push_back({layer, tensor});
    if (!is_token_embedding(layer)) continue;
    tied.push_back({layer.starts_with("language_model.") ? "language_model.lm_head" : "lm_head", tensor});
  }
  const bool may_be_tied = !config.empty() && config_may_tie_head(config);
  if (may_be_tied && heads.empty()) heads = tied;
  if (heads.empty()) fail("the model has no output head to quantise, such as lm_head, and no embedding tied to one");
  if (heads.size() > 1) fail("the output head to quantise could be {} or {}", heads[0].tensor, heads[1].tensor);
  if (may_be_tied && tied.empty()) {
    fail(
        "{} may also be the model's embedding, which must stay dense; save the model with save_pretrained, or set "
        "tie_word_embeddings to false in {} if it has an embedding of its own",
        heads.front().tensor, config.string());
  }
  return heads.front();
}

}  // namespace nmgen
