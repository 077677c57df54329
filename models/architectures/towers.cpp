// The blocks that a multimodal model has for images and sound. Each function takes the whole model's config.
#include "models/architectures/parts.hpp"

namespace nmgen::parts {
namespace {

/// The vision config, with the defaults of its class.
struct Tower {
  Tower(const Settings& whole, int64_t usual_hidden, int64_t usual_inner, int64_t usual_depth)
      : config(whole.part("vision_config")),
        hidden(config.size_or(config.spelling({"hidden_size", "vt_hidden_size"}), usual_hidden)),
        inner(config.size_or(config.spelling({"intermediate_size", "vt_intermediate_size"}), usual_inner)),
        depth(config.size_or(config.spelling({"depth", "num_hidden_layers", "vt_num_hidden_layers"}), usual_depth)) {}

  Layers blocks(std::string_view list, const Layers& block) const { return config.repeated(list, depth, block); }

  /// As Qwen's and GLM's are.
  Layers visual(const std::string& name, const Layers& mlp) const {
    const Layers heads = {{"attn.qkv", {3 * hidden, hidden}}, {"attn.proj", {hidden, hidden}}};
    return blocks(name + ".blocks", heads + under("mlp", mlp));
  }

  /// Joins neighbouring patches, and projects them to the language model's size.
  Layers merger(const char* first, const char* second, int64_t outputs) const {
    const int64_t side = config.has("spatial_merge_size") ? config.size("spatial_merge_size", 64) : 2;
    const int64_t merged = hidden * side * side;
    return {{first, {merged, merged}}, {second, {outputs, merged}}};
  }

  int64_t outputs(int64_t usual) const { return config.size_or("out_hidden_size", usual); }

  Settings config;
  int64_t hidden;
  int64_t inner;
  int64_t depth;
};

/// Gemma 4 wraps each in a module that clips its values.
Layers clipped(Layers layers) {
  for (ModelLayer& layer : layers) layer.name += ".linear";
  return layers;
}

Layers gemma4_audio(const Settings& config) {
  const int64_t hidden = config.size_or("hidden_size", 1024);
  const Layers feed_forward = mlp({"ffw_layer_1", "ffw_layer_2"}, hidden, 4 * hidden);
  const Layers block = under("feed_forward1", feed_forward) + under("feed_forward2", feed_forward) +
                       under("self_attn", projections({"q_proj", "k_proj", "v_proj", "post"}, hidden, hidden)) +
                       under("lconv1d", {{"linear_start", {2 * hidden, hidden}}, {"linear_end", {hidden, hidden}}});
  return config.repeated("model.audio_tower.layers", config.size_or("num_hidden_layers", 12),
                         clipped(block) + Layers{{"self_attn.relative_k_proj", {hidden, hidden}}});
}

Layers clip_block(const Tower& tower, const char* output) {
  return under("self_attn", projections({"q_proj", "k_proj", "v_proj", output}, tower.hidden, tower.hidden)) +
         under("mlp", mlp({"fc1", "fc2"}, tower.hidden, tower.inner));
}

}  // namespace

Layers siglip_tower(const Settings& config) {
  const Tower tower(config, 768, 3072, 12);
  return tower.blocks("vision_tower.vision_model.encoder.layers", clip_block(tower, "out_proj"));
}

Layers minimax_tower(const Settings& config) {
  const Tower tower(config, 1280, 5120, 32);
  return tower.blocks("vision_tower.vision_model.encoder.layers", clip_block(tower, "out_proj"));
}

Layers mllama_tower(const Settings& config) {
  const Tower tower(config, 1280, 5120, 32);
  const Layers block = clip_block(tower, "o_proj");
  return tower.blocks("vision_model.transformer.layers", block) +
         config.repeated("vision_model.global_transformer.layers", tower.config.size_or("num_global_layers", 8), block);
}

Layers llama4_tower(const Settings& config) {
  const Tower tower(config, 768, 5632, 34);
  return tower.blocks("vision_model.model.layers", clip_block(tower, "o_proj"));
}

Layers gemma4_towers(const Settings& config) {
  Layers audio = config.has("audio_config") ? gemma4_audio(config.part("audio_config")) : Layers{};
  if (!config.has("vision_config")) return audio;
  const Settings vision = config.part("vision_config", {{"hidden_size", 768},
                                                        {"intermediate_size", 3072},
                                                        {"num_hidden_layers", 16},
                                                        {"num_attention_heads", 12},
                                                        {"num_key_value_heads", 12},
                                                        {"head_dim", 64}});
  return vision.repeated("model.vision_tower.encoder.layers", vision.size("num_hidden_layers"),
                         clipped(attention(vision) + gated_mlp(vision))) +
         audio;
}

Layers pixtral_tower(const Settings& config) {
  const Tower tower(config, 1024, 4096, 24);
  return tower.blocks("vision_tower.transformer.layers",
                      under("attention", projections(usual_projections, tower.hidden, tower.hidden)) +
                          under("feed_forward", gated(tower.hidden, tower.inner)));
}

Layers kimi_tower(const Settings& config) {
  const Tower tower(config, 1152, 4304, 27);
  const Layers heads = {{"wqkv", {3 * tower.hidden, tower.hidden}}, {"wo", {tower.hidden, tower.hidden}}};
  return tower.blocks("vision_tower.encoder.blocks", heads + mlp({"mlp.fc0", "mlp.fc1"}, tower.hidden, tower.inner));
}

Layers qwen2_tower(const Settings& config) {
  Tower tower(config, 1280, 0, 32);
  tower.hidden = tower.config.size_or("embed_dim", 1280);  // Its `hidden_size` is that of its output.
  const double ratio = tower.config.has("mlp_ratio") ? tower.config.ratio("mlp_ratio") : 4;
  const auto inner = static_cast<int64_t>(ratio * static_cast<double>(tower.hidden));
  return tower.visual("visual", mlp({"fc1", "fc2"}, tower.hidden, inner)) +
         under("visual.merger.mlp", tower.merger("0", "2", tower.config.size_or("hidden_size", 3584)));
}

Layers qwen2_5_tower(const Settings& config) {
  const Tower tower(config, 3584, 3420, 32);
  return tower.visual("visual", gated(tower.hidden, tower.inner)) +
         under("visual.merger.mlp", tower.merger("0", "2", tower.outputs(3584)));
}

Layers qwen3_tower(const Settings& config) {
  const Tower tower(config, 1152, 4304, 27);
  const int64_t usual_mergers = config.word("model_type").starts_with("qwen3_vl") ? 3 : 0;
  const std::string key = "deepstack_visual_indexes";
  return tower.visual("model.visual", mlp({"linear_fc1", "linear_fc2"}, tower.hidden, tower.inner)) +
         config.repeated("model.visual.deepstack_merger_list",
                         tower.config.has(key) ? tower.config.entries(key) : usual_mergers,
                         tower.merger("linear_fc1", "linear_fc2", tower.outputs(3584)));
}

Layers glm_tower(const Settings& config) {
  const Tower tower(config, 1536, 0, 24);
  return tower.visual("model.visual", gated(tower.hidden, tower.outputs(4096)));
}

}  // namespace nmgen::parts
