// The layers with which a decoder's block mixes its tokens.
#include "models/architectures/parts.hpp"

namespace nmgen::parts {
namespace {

struct Heads {
  explicit Heads(const Settings& block)
      : hidden(block.size("hidden_size")),
        count(block.size("num_attention_heads", hidden)),
        key_count(block.size_or("num_key_value_heads", count)),
        size(block.size_or(block.spelling({"head_dim", "attention_head_dim"}), hidden / count)) {}

  /// The query, key, value and output projections, in that order.
  Layers layers(const std::string& prefix = "self_attn") const {
    const int64_t values = value_size.value_or(size);
    return under(prefix, {{"q_proj", {count * size, hidden}},
                          {"k_proj", {key_count * size, hidden}},
                          {"v_proj", {key_count * values, hidden}},
                          {"o_proj", {hidden, count * values}}});
  }

  int64_t hidden;
  int64_t count;
  int64_t key_count;
  int64_t size;
  std::optional<int64_t> value_size;
};

/// Whether a hybrid's block has full attention. Unless the config lists them, the last of each `interval` has.
bool is_full(const Settings& block, std::string_view other_type, int64_t interval) {
  if (!block.has("layer_types")) return (block.index() + 1) % interval == 0;
  return block.entry("layer_types", {"full_attention", other_type}) == "full_attention";
}

/// GLM's blocks may reuse the tokens that an earlier one chose.
bool has_indexer(const Settings& block) {
  const std::string key = block.spelling({"indexer_types", "index_topk_pattern"});
  if (block.has(key)) return is_one_of(block.entry(key, {"full", "shared", "F", "S"}), {"full", "F"});
  const int64_t skipped = block.has("index_skip_topk_offset") ? block.count("index_skip_topk_offset") : 2;
  return std::max<int64_t>(block.index() + 1 - skipped, 0) % block.size_or("index_topk_freq", 1) == 0;
}

/// Full attention, with a gate for its output beside the queries, or else a gated delta net.
Layers qwen_hybrid(const Settings& block, bool joins_inputs) {
  if (is_full(block, "linear_attention", block.size_or("full_attention_interval", 4))) {
    Layers layers = attention(block);
    if (block.flag("attn_output_gate", true)) layers.front().info.n *= 2;
    return layers;
  }
  const int64_t hidden = block.size("hidden_size");
  const int64_t heads = block.size("linear_num_value_heads");
  const int64_t keys = block.size("linear_num_key_heads") * block.size("linear_key_head_dim");
  const int64_t values = heads * block.size("linear_value_head_dim");
  const Layers joined = {{"in_proj_qkvz", {2 * keys + 2 * values, hidden}}, {"in_proj_ba", {2 * heads, hidden}}};
  const Layers apart = {{"in_proj_qkv", {2 * keys + values, hidden}},
                        {"in_proj_z", {values, hidden}},
                        {"in_proj_b", {heads, hidden}},
                        {"in_proj_a", {heads, hidden}}};
  return under("linear_attn", (joins_inputs ? joined : apart) + Layers{{"out_proj", {hidden, values}}});
}

}  // namespace

Layers attention(const Settings& block) { return Heads(block).layers(); }

Layers joined_attention(const Settings& block) {
  const Heads heads(block);
  return {{"self_attn.qkv_proj", {(heads.count + 2 * heads.key_count) * heads.size, heads.hidden}},
          heads.layers().back()};
}

Layers mllama_attention(const Settings& block) {
  if (!block.has("cross_attention_layers")) block.refuse("cross_attention_layers", "is missing");
  return Heads(block).layers(block.lists("cross_attention_layers", block.index()) ? "cross_attn" : "self_attn");
}

Layers phi_attention(const Settings& block) {
  Layers layers = attention(block);
  layers.back().name = "self_attn.dense";
  return layers;
}

Layers gemma4_attention(const Settings& block) {
  const int64_t later_blocks = block.size("num_hidden_layers") - 1 - block.index();
  const bool is_global = is_full(block, "sliding_attention", 6) || later_blocks == 0;
  const bool keys_are_values = is_global && block.flag("attention_k_eq_v");
  Heads heads(block);
  if (is_global && !block.has("per_layer_config")) {
    heads.size = block.size_or("global_head_dim", 512);
    if (keys_are_values) heads.key_count = block.size_or("num_global_key_value_heads", heads.key_count);
  }
  const Layers all = heads.layers();
  if (later_blocks < block.count("num_kv_shared_layers")) return {all[0], all[3]};
  return keys_are_values ? Layers{all[0], all[1], all[3]} : all;
}

Layers mimo_attention(const Settings& block) {
  Heads heads(block);
  heads.value_size = block.size("v_head_dim");
  const std::string type = block.entry(block.spelling({"layer_types", "hybrid_layer_pattern"}),
                                       {"full_attention", "sliding_attention", "0", "1"});
  if (is_one_of(type, {"sliding_attention", "1"})) {
    heads.count = block.size_or("swa_num_attention_heads", heads.count);
    heads.key_count = block.size_or("swa_num_key_value_heads", 2 * heads.key_count);
    heads.size = block.size_or("swa_head_dim", heads.size);
    heads.value_size = block.size_or("swa_v_head_dim", *heads.value_size);
  }
  return heads.layers();
}

Layers minimax_m3_attention(const Settings& block) {
  const auto indexer = [&](int64_t heads, int64_t size) {
    const int64_t hidden = block.size("hidden_size");
    return Layers{{"self_attn.index_q_proj", {heads * size, hidden}}, {"self_attn.index_k_proj", {size, hidden}}};
  };
  if (block.flag("attention_output_gate")) block.refuse("attention_output_gate", "adds layers that are not known");
  if (block.has("layer_types")) {
    if (is_full(block, "minimax_m3_sparse", 1)) return attention(block);
    return attention(block) + indexer(block.size("index_n_heads"), block.size("index_head_dim"));
  }
  const Settings sparse = block.part("sparse_attention_config");
  if (sparse.entry("sparse_attention_freq", {"0", "1"}) == "0") return attention(block);
  return attention(block) + indexer(sparse.size("sparse_num_index_heads"), sparse.size("sparse_index_dim"));
}

Layers latent_attention(const Settings& block) {
  const int64_t hidden = block.size("hidden_size"), heads = block.size("num_attention_heads");
  const int64_t rotated = block.size("qk_rope_head_dim"), unrotated = block.size("qk_nope_head_dim");
  const int64_t queries = heads * (rotated + unrotated), values = block.size("v_head_dim");
  const int64_t query_rank = block.count("q_lora_rank"), rank = block.size("kv_lora_rank");
  const Layers query = query_rank == 0
                           ? Layers{{"q_proj", {queries, hidden}}}
                           : Layers{{"q_a_proj", {query_rank, hidden}}, {"q_b_proj", {queries, query_rank}}};
  return under("self_attn", query + Layers{{"kv_a_proj_with_mqa", {rank + rotated, hidden}},
                                           {"kv_b_proj", {heads * (unrotated + values), rank}},
                                           {"o_proj", {hidden, heads * values}}});
}

Layers indexed_attention(const Settings& block) {
  if (!has_indexer(block)) return latent_attention(block);
  const int64_t hidden = block.size("hidden_size");
  const int64_t heads = block.size("index_n_heads"), size = block.size("index_head_dim");
  return latent_attention(block) + under("self_attn.indexer", {{"wq_b", {heads * size, block.size("q_lora_rank")}},
                                                               {"wk", {size, hidden}},
                                                               {"weights_proj", {heads, hidden}}});
}

Layers deepseek_v4_attention(const Settings& block) {
  const int64_t hidden = block.size("hidden_size"), size = block.size("head_dim"), rank = block.size("q_lora_rank");
  const int64_t queries = block.size("num_attention_heads") * size;
  const int64_t groups = block.size("o_groups"), outputs = groups * block.size("o_lora_rank");
  const auto compressor = [&](int64_t n) {
    return under("compressor", {{"wkv", {n, hidden}}, {"wgate", {n, hidden}}});
  };
  Layers layers = {{"wq_a", {rank, hidden}},
                   {"wq_b", {queries, rank}},
                   {"wkv", {size, hidden}},
                   {"wo_a", {outputs, queries / groups}},
                   {"wo_b", {hidden, outputs}}};
  const std::string type = block.entry(
      block.spelling({"layer_types", "compress_ratios"}),
      {"sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention", "0", "4", "128"});
  if (is_one_of(type, {"heavily_compressed_attention", "128"})) layers = layers + compressor(size);
  if (is_one_of(type, {"compressed_sparse_attention", "4"})) {
    const int64_t heads = block.size("index_n_heads"), index_size = block.size("index_head_dim");
    const Layers scorer = {{"wq_b", {heads * index_size, rank}}, {"weights_proj", {heads, hidden}}};
    layers = layers + compressor(2 * size) + under("indexer", scorer + compressor(2 * index_size));
  }
  return under("attn", layers);
}

Layers qwen3_next_attention(const Settings& block) { return qwen_hybrid(block, /*joins_inputs=*/true); }

Layers qwen3_5_attention(const Settings& block) { return qwen_hybrid(block, /*joins_inputs=*/false); }

Layers kimi_linear_attention(const Settings& block) {
  if (block.flag("mla_use_output_gate")) block.refuse("mla_use_output_gate", "adds layers that are not known");
  const Settings delta = block.has("layer_types") ? block : block.part("linear_attn_config");
  const bool is_nested = !block.has("layer_types");
  if (is_nested ? !delta.lists("kda_layers", block.index() + 1) : is_full(block, "linear_attention", 1))
    return latent_attention(block);
  const int64_t hidden = block.size("hidden_size");
  const int64_t heads = delta.size(is_nested ? "num_heads" : "linear_num_heads");
  const int64_t size = delta.size(is_nested ? "head_dim" : "linear_head_dim");
  const Layers gates = {{"f_a_proj", {size, hidden}},
                        {"f_b_proj", {heads * size, size}},
                        {"g_a_proj", {size, hidden}},
                        {"g_b_proj", {heads * size, size}},
                        {"b_proj", {heads, hidden}}};
  return under("self_attn", projections(usual_projections, hidden, heads * size) + gates);
}

Layers nemotron_nas_attention(const Settings& block) {
  const Settings own = block.entry("block_configs").part("attention");
  if (own.flag("no_op")) return {};
  Heads heads(block);
  if (own.flag("replace_with_linear")) return {{"self_attn.linear_attn", {heads.hidden, heads.hidden}}};
  heads.key_count = heads.count / own.size("n_heads_in_group", heads.count);
  return heads.layers();
}

Layers nemotron_h_attention(const Settings& block) { return Heads(block).layers("mixer"); }

Layers nemotron_h_mamba(const Settings& block) {
  const int64_t hidden = block.size("hidden_size"), heads = block.size("mamba_num_heads");
  const int64_t inner = heads * block.size("mamba_head_dim");
  const int64_t states = block.size(block.spelling({"mamba_n_groups", "n_groups"})) * block.size("ssm_state_size");
  return {{"mixer.in_proj", {2 * inner + 2 * states + heads, hidden}}, {"mixer.out_proj", {hidden, inner}}};
}

}  // namespace nmgen::parts
