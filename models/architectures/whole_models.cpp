// Models that are not of Llama's shape.
#include "models/architectures/parts.hpp"
#include "support/json.hpp"

namespace nmgen::parts {
namespace {

Layers bert_like(const Settings& config, const AttentionNames& names) {
  const int64_t hidden = config.size("hidden_size");
  Layers block = under("attention", projections(names, hidden, hidden));
  if (config.flag("add_cross_attention")) block = block + under("crossattention", projections(names, hidden, hidden));
  block = block + mlp({"intermediate.dense", "output.dense"}, hidden, config.size("intermediate_size"));
  return config.repeated("encoder.layer", config.size("num_hidden_layers"), block);
}

}  // namespace

Layers bert(const Settings& config) {
  return bert_like(config, {"self.query", "self.key", "self.value", "output.dense"});
}

Layers vit(const Settings& config) {
  return bert_like(config, {"attention.query", "attention.key", "attention.value", "output.dense"});
}

Layers distilbert(const Settings& config) {
  const int64_t hidden = config.size("dim");
  return config.repeated("transformer.layer", config.size("n_layers"),
                         under("attention", projections({"q_lin", "k_lin", "v_lin", "out_lin"}, hidden, hidden)) +
                             under("ffn", mlp({"lin1", "lin2"}, hidden, config.size("hidden_dim"))));
}

Layers gpt2(const Settings& config) {
  const int64_t hidden = config.size("n_embd");
  Layers block = {{"attn.c_attn", {3 * hidden, hidden}}, {"attn.c_proj", {hidden, hidden}}};
  if (config.flag("add_cross_attention")) {
    block =
        block + under("crossattention",
                      {{"q_attn", {hidden, hidden}}, {"c_attn", {2 * hidden, hidden}}, {"c_proj", {hidden, hidden}}});
  }
  block = block + under("mlp", mlp({"c_fc", "c_proj"}, hidden, config.size_or("n_inner", 4 * hidden)));
  return config.repeated("transformer.h", config.size("n_layer"), block) + output_head(config, hidden);
}

Layers opt(const Settings& config) {
  const int64_t hidden = config.size("hidden_size");
  const int64_t embedding = config.size_or("word_embed_proj_dim", hidden);
  const Layers block = under("self_attn", projections({"q_proj", "k_proj", "v_proj", "out_proj"}, hidden, hidden)) +
                       mlp({"fc1", "fc2"}, hidden, config.size("ffn_dim"));
  Layers decoder = config.repeated("layers", config.size("num_hidden_layers"), block);
  if (embedding != hidden) decoder = decoder + mlp({"project_in", "project_out"}, embedding, hidden);
  return under("model.decoder", decoder) + output_head(config, embedding);
}

Layers t5(const Settings& config) {
  const int64_t hidden = config.size("d_model");
  const int64_t heads_size = config.size("num_heads") * config.size("d_kv");
  const bool is_gated = config.word("feed_forward_proj").starts_with("gated-");
  const int64_t inner = config.size("d_ff");
  const Layers dense = is_gated ? mlp({"wi_0", "wi_1", "wo"}, hidden, inner) : mlp({"wi", "wo"}, hidden, inner);
  const Layers heads = projections({"q", "k", "v", "o"}, hidden, heads_size);
  const Layers self_attention = under("layer.0.SelfAttention", heads);

  const int64_t count = config.size("num_layers");
  Layers encoder = config.repeated("encoder.block", count, self_attention + under("layer.1.DenseReluDense", dense));
  if (config["architectures"] == Json::array({"T5EncoderModel"})) return encoder;
  const Layers block =
      self_attention + under("layer.1.EncDecAttention", heads) + under("layer.2.DenseReluDense", dense);
  return encoder + config.repeated("decoder.block", config.size_or("num_decoder_layers", count), block) +
         output_head(config, hidden);
}

/// Each block is of one kind, by a list or by a letter.
Layers nemotron_h(const Settings& config) {
  const std::string key = config.spelling({"layers_block_type", "layer_types", "hybrid_override_pattern"});
  const auto block = [&](const Settings& own) {
    const std::string kind =
        own.entry(key, {"mamba", "linear_attention", "attention", "full_attention", "mlp", "moe", "M", "*", "-", "E"});
    if (is_one_of(kind, {"mamba", "linear_attention", "M"})) return nemotron_h_mamba(own);
    if (is_one_of(kind, {"attention", "full_attention", "*"})) return nemotron_h_attention(own);
    return is_one_of(kind, {"mlp", "-"}) ? nemotron_h_mlp(own) : nemotron_h_experts(own);
  };
  return config.numbered("backbone.layers", config.entries(key), block) +
         output_head(config, config.size("hidden_size"));
}

Layers deepseek_v4(const Settings& config) {
  const auto block = [](const Settings& own) { return deepseek_v4_attention(own) + deepseek_v4_experts(own); };
  return config.numbered("layers", config.size("num_hidden_layers"), block) +
         output_head(config, config.size("hidden_size"), "head");
}

}  // namespace nmgen::parts
