#include "models/layers/architectures.hpp"

#include <fmt/ranges.h>

#include "models/checkpoint/config.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace nmgen {

using Layers = std::vector<ModelLayer>;

/// The defaults of one of transformers' config classes. A zero is none.
using Presets = std::map<std::string, int64_t>;

class Config {
 public:
  Config(const Json& json, std::string source, Presets presets)
      : json_(json), source_(std::move(source)), presets_(std::move(presets)) {}

  /// A nested config, from which transformers leaves out whatever equals its preset.
  Config part(const std::string& key, Presets presets) const {
    if (!(*this)[key].is_object()) fail("{}: '{}' must be an object", source_, key);
    return {(*this)[key], fmt::format("{}: {}", source_, key), std::move(presets)};
  }

  const Json& operator[](const std::string& key) const { return field(json_, key); }
  bool has(const std::string& key) const { return !(*this)[key].is_null(); }
  bool flag(const std::string& key) const { return flag_field(json_, key, false, source_); }
  std::string word(const std::string& key) const { return has(key) ? lower_case(text_field(json_, key, source_)) : ""; }

  int64_t size(const std::string& key, int64_t limit = Shape::max_size) const {
    return takes_preset(key) ? presets_.at(key) : count_field(json_, key, limit, source_);
  }

  /// `derived` stands in for a size that is null, or that is left out and has no preset.
  int64_t size_or(const std::string& key, int64_t derived) const {
    return has(key) || takes_preset(key) ? size(key) : derived;
  }

  /// `layers`, under the names `list.0.`, `list.1.` and so on.
  Layers repeated(std::string_view list, int64_t count, const Layers& layers) const {
    if (count * std::ssize(layers) > max_config_layers) {
      fail("{} describes {} layers or more, and the limit is {}", source_, count * std::ssize(layers),
           max_config_layers);
    }
    Layers all;
    for (int64_t index = 0; index < count; ++index) {
      for (const ModelLayer& layer : layers)
        all.push_back({fmt::format("{}.{}.{}", list, index, layer.name), layer.info});
    }
    return all;
  }

 private:
  bool takes_preset(const std::string& key) const {
    return !json_.contains(key) && presets_.contains(key) && presets_.at(key) > 0;
  }

  const Json& json_;
  std::string source_;
  Presets presets_;
};

namespace {

Layers operator+(Layers first, const Layers& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Layers under(const std::string& prefix, Layers layers) {
  for (ModelLayer& layer : layers) layer.name = prefix + '.' + layer.name;
  return layers;
}

/// The names of the query, key, value and output projections.
using AttentionNames = std::array<const char*, 4>;

Layers attention(const AttentionNames& names, int64_t hidden, int64_t queries, int64_t keys) {
  return {{names[0], {queries, hidden}},
          {names[1], {keys, hidden}},
          {names[2], {keys, hidden}},
          {names[3], {hidden, queries}}};
}

Layers attention(const AttentionNames& names, int64_t hidden) { return attention(names, hidden, hidden, hidden); }

/// The last of `names` projects down, and the others up.
Layers mlp(std::initializer_list<const char*> names, int64_t hidden, int64_t inner) {
  Layers layers;
  for (const char* name : names) layers.push_back({name, {inner, hidden}});
  layers.back().info = {hidden, inner};
  return layers;
}

Layers output_head(const Config& config, int64_t hidden) {
  const int64_t words = config.size_or("vocab_size", 0);
  return words == 0 ? Layers{} : Layers{{"lm_head", {words, hidden}}};
}

/// The sizes that Llama and its descendants share.
struct Decoder {
  explicit Decoder(const Config& config) : hidden(config.size("hidden_size")) {
    const int64_t heads = config.size("num_attention_heads", hidden);
    const int64_t head_size = config.size_or("head_dim", hidden / heads);
    queries = heads * head_size;
    keys = config.size_or("num_key_value_heads", heads) * head_size;
  }

  Layers self_attention() const {
    return under("self_attn", attention({"q_proj", "k_proj", "v_proj", "o_proj"}, hidden, queries, keys));
  }

  Layers model(const Config& config, const Layers& block) const {
    return config.repeated("model.layers", config.size("num_hidden_layers"), block) + output_head(config, hidden);
  }

  int64_t hidden;
  int64_t queries = 0;
  int64_t keys = 0;
};

Layers llama_layers(const Config& config) {
  const Decoder decoder(config);
  const Layers gated = mlp({"gate_proj", "up_proj", "down_proj"}, decoder.hidden, config.size("intermediate_size"));
  return decoder.model(config, decoder.self_attention() + under("mlp", gated));
}

Layers mixtral_layers(const Config& config) {
  const Decoder decoder(config);
  const int64_t count = config.size("num_local_experts");
  const Layers expert = mlp({"w1", "w3", "w2"}, decoder.hidden, config.size("intermediate_size"));
  const Layers experts = Layers{{"gate", {count, decoder.hidden}}} + config.repeated("experts", count, expert);
  return decoder.model(config, decoder.self_attention() + under("block_sparse_moe", experts));
}

Layers phi3_layers(const Config& config) {
  const Decoder decoder(config);
  const int64_t inner = config.size("intermediate_size");
  return decoder.model(config, {{"self_attn.qkv_proj", {decoder.queries + 2 * decoder.keys, decoder.hidden}},
                                {"self_attn.o_proj", {decoder.hidden, decoder.queries}},
                                {"mlp.gate_up_proj", {2 * inner, decoder.hidden}},
                                {"mlp.down_proj", {decoder.hidden, inner}}});
}

Layers gemma3_layers(const Config& config) {
  const Config text = config.part("text_config", {{"hidden_size", 2304},
                                                  {"intermediate_size", 9216},
                                                  {"num_hidden_layers", 26},
                                                  {"num_attention_heads", 8},
                                                  {"num_key_value_heads", 4},
                                                  {"head_dim", 256},
                                                  {"vocab_size", 262208}});
  Layers layers = under("language_model", llama_layers(text));
  if (!config.has("vision_config")) return layers;
  const Config vision =
      config.part("vision_config", {{"hidden_size", 768}, {"intermediate_size", 3072}, {"num_hidden_layers", 12}});
  const int64_t hidden = vision.size("hidden_size");
  const Layers block = under("self_attn", attention({"q_proj", "k_proj", "v_proj", "out_proj"}, hidden)) +
                       under("mlp", mlp({"fc1", "fc2"}, hidden, vision.size("intermediate_size")));
  return layers + vision.repeated("vision_tower.vision_model.encoder.layers", vision.size("num_hidden_layers"), block);
}

Layers encoder_layers(const Config& config, const AttentionNames& names) {
  const int64_t hidden = config.size("hidden_size");
  Layers block = under("attention", attention(names, hidden));
  if (config.flag("add_cross_attention")) block = block + under("crossattention", attention(names, hidden));
  block = block + mlp({"intermediate.dense", "output.dense"}, hidden, config.size("intermediate_size"));
  return config.repeated("encoder.layer", config.size("num_hidden_layers"), block);
}

Layers bert_layers(const Config& config) {
  return encoder_layers(config, {"self.query", "self.key", "self.value", "output.dense"});
}

Layers vit_layers(const Config& config) {
  return encoder_layers(config, {"attention.query", "attention.key", "attention.value", "output.dense"});
}

Layers distilbert_layers(const Config& config) {
  const int64_t hidden = config.size("dim");
  return config.repeated("transformer.layer", config.size("n_layers"),
                         under("attention", attention({"q_lin", "k_lin", "v_lin", "out_lin"}, hidden)) +
                             under("ffn", mlp({"lin1", "lin2"}, hidden, config.size("hidden_dim"))));
}

Layers gpt2_layers(const Config& config) {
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

Layers opt_layers(const Config& config) {
  const int64_t hidden = config.size("hidden_size");
  const int64_t embedding = config.size_or("word_embed_proj_dim", hidden);
  const Layers block = under("self_attn", attention({"q_proj", "k_proj", "v_proj", "out_proj"}, hidden)) +
                       mlp({"fc1", "fc2"}, hidden, config.size("ffn_dim"));
  Layers decoder = config.repeated("layers", config.size("num_hidden_layers"), block);
  if (embedding != hidden) decoder = decoder + mlp({"project_in", "project_out"}, embedding, hidden);
  return under("model.decoder", decoder) + output_head(config, embedding);
}

Layers t5_layers(const Config& config) {
  const int64_t hidden = config.size("d_model");
  const int64_t heads_size = config.size("num_heads") * config.size("d_kv");
  const bool is_gated = config.word("feed_forward_proj").starts_with("gated-");
  const int64_t inner = config.size("d_ff");
  const Layers dense = is_gated ? mlp({"wi_0", "wi_1", "wo"}, hidden, inner) : mlp({"wi", "wo"}, hidden, inner);
  const Layers heads = attention({"q", "k", "v", "o"}, hidden, heads_size, heads_size);
  const Layers self_attention = under("layer.0.SelfAttention", heads);

  const int64_t count = config.size("num_layers");
  Layers encoder = config.repeated("encoder.block", count, self_attention + under("layer.1.DenseReluDense", dense));
  if (config["architectures"] == Json::array({"T5EncoderModel"})) return encoder;
  const Layers block =
      self_attention + under("layer.1.EncDecAttention", heads) + under("layer.2.DenseReluDense", dense);
  return encoder + config.repeated("decoder.block", config.size_or("num_decoder_layers", count), block) +
         output_head(config, hidden);
}

constexpr MlpActivation swiglu{"gate_proj", "silu"};
constexpr MlpActivation geglu{"gate_proj", "gelu_pytorch_tanh"};
constexpr MlpActivation later_geglu{"gate_proj", "gelu_pytorch_tanh", "hidden_activation"};
constexpr MlpActivation bert_gelu{"intermediate.dense", "gelu"};

constexpr auto architectures = std::to_array<Architecture>({
    {"llama", llama_layers, swiglu},
    {"mistral", llama_layers, swiglu, 8},
    {"mixtral", mixtral_layers, {}, 8},
    {"qwen2", llama_layers, swiglu, 32},
    {"qwen3", llama_layers, swiglu, 32, 128},
    {"gemma", llama_layers, geglu, 16, 256},
    {"gemma2", llama_layers, later_geglu, 4, 256},
    {"gemma3", gemma3_layers, later_geglu},
    {"gemma3_text", llama_layers, later_geglu, 4, 256},
    {.model_type = "phi3", .layers = phi3_layers, .fuses = false},
    {.model_type = "gpt2", .layers = gpt2_layers, .fuses = false},
    {"opt", opt_layers},
    {"t5", t5_layers},
    {"bert", bert_layers, bert_gelu},
    {"roberta", bert_layers, bert_gelu},
    {"xlm-roberta", bert_layers, bert_gelu},
    {"distilbert", distilbert_layers},
    {"vit", vit_layers},
});

}  // namespace

const Architecture* find_architecture(std::string_view model_type) {
  const auto* found = std::ranges::find(architectures, model_type, &Architecture::model_type);
  return found == architectures.end() ? nullptr : found;
}

std::vector<ModelLayer> config_layers(const std::filesystem::path& path) {
  const std::string model_type = config_model_type(path);
  const Json json = read_json_object(path);
  if (json.contains("weight_map")) fail("{} is an index of shards; name its folder", path.string());
  const Architecture* architecture = find_architecture(model_type);
  if (architecture == nullptr) {
    std::vector<std::string_view> known(architectures.size());
    std::ranges::transform(architectures, known.begin(), &Architecture::model_type);
    fail("{} has {}, and layers are known only for {}; name the checkpoint instead, or each shape with --shape NxK",
         path.string(), model_type.empty() ? "no model_type" : fmt::format("the model_type '{}'", model_type),
         fmt::join(known, ", "));
  }
  const Presets presets = {{"num_key_value_heads", architecture->key_value_heads},
                           {"head_dim", architecture->head_size}};
  Layers layers = architecture->layers(Config(json, path.string(), presets));
  for (const ModelLayer& layer : layers) {
    const int64_t n = layer.info.n, k = layer.info.k;
    if (std::max(n, k) > Shape::max_size || std::min(n, k) < 1) {
      fail("{} makes {} {}x{}, but a size is from 1 to {}", path.string(), layer.name, n, k, Shape::max_size);
    }
  }
  return layers;
}

}  // namespace nmgen
