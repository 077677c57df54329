#include "models/layers/fusion.hpp"

#include <set>

#include "models/layers/names.hpp"
#include "support/text.hpp"

namespace nmgen {
namespace {

struct Fusion {
  std::string_view name;
  std::array<std::string_view, 3> members;  ///< The third may be empty.
};

constexpr auto fusions = std::to_array<Fusion>({
    {"qkv_proj", {"q_proj", "k_proj", "v_proj"}},
    {"qkv_proj", {"query", "key", "value"}},
    {"qkv_proj", {"q_lin", "k_lin", "v_lin"}},
    {"qkv_proj", {"q", "k", "v"}},
    {"qkv_proj", {"wq", "wk", "wv"}},
    {"gate_up_proj", {"gate_proj", "up_proj"}},
    {"gate_up_proj", {"gate", "up"}},
    {"gate_up_proj", {"w1", "w3"}},
    {"gate_up_proj", {"wi_0", "wi_1"}},
});

/// One whose code in transformers gives the members of each fusion the same x. The package's tests run them all.
struct Architecture {
  std::string_view model_type;
  std::string_view activated = {};  ///< How the name ends of the layer that an activation directly follows.
  std::string_view usual_activation = {};
  const char* activation_key = "hidden_act";
};

constexpr auto architectures = std::to_array<Architecture>({
    {"llama", "gate_proj", "silu"},
    {"mistral", "gate_proj", "silu"},
    {"qwen2", "gate_proj", "silu"},
    {"qwen3", "gate_proj", "silu"},
    {"gemma", "gate_proj", "gelu_pytorch_tanh"},
    {"gemma2", "gate_proj", "gelu_pytorch_tanh", "hidden_activation"},
    {"gemma3", "gate_proj", "gelu_pytorch_tanh", "hidden_activation"},
    {"gemma3_text", "gate_proj", "gelu_pytorch_tanh", "hidden_activation"},
    {"bert", "intermediate.dense", "gelu"},
    {"roberta", "intermediate.dense", "gelu"},
    {"xlm-roberta", "intermediate.dense", "gelu"},
    {"mixtral"},
    {"opt"},
    {"t5"},
    {"distilbert"},
    {"vit"},
});

std::string_view text_of(const ConfigTexts& config, const std::string& key, std::string_view usual = {}) {
  const auto found = config.find(key);
  return found == config.end() ? usual : found->second;
}

/// From its name in transformers. It is `none` if no kernel has it.
Activation activation_named(std::string_view name) {
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::gelu_tanh;
  return name == "gelu" ? Activation::gelu : name == "relu" ? Activation::relu : Activation::none;
}

Epilogue epilogue_of(const FusedLayer& layer, const Architecture& architecture, const ConfigTexts& config) {
  if (architecture.activated.empty() || !layer.sources.front().ends_with(architecture.activated)) return {};
  const bool gated = architecture.activated == "gate_proj";
  // A gate's rows are interleaved with the up projection's, which would break up rows that share positions or a scale.
  if (gated && (layer.sources.size() != 2 || row_step(layer.info) != 1)) return {};
  const Activation activation =
      activation_named(text_of(config, architecture.activation_key, architecture.usual_activation));
  return {activation, gated && activation != Activation::none};
}

bool is_cross_attention(std::string_view name) {
  return std::ranges::any_of(name_parts(name), [](std::string_view part) {
    return is_one_of(part, {"crossattention", "cross_attn", "encoder_attn", "EncDecAttention"});
  });
}

/// Cross-attention's queries come from another x than its keys and values.
std::optional<Fusion> fusion_with(std::string_view name) {
  for (Fusion fusion : fusions) {
    if (is_cross_attention(name) && !fusion.members[2].empty()) {
      fusion = {"kv_proj", {fusion.members[1], fusion.members[2]}};
    }
    if (const std::string_view last = name_parts(name).back();
        !last.empty() && std::ranges::count(fusion.members, last) > 0) {
      return fusion;
    }
  }
  return std::nullopt;
}

bool can_join(const WeightInfo& info, const Fusion& fusion) {
  const bool has_one_scale = !info.quant.is_none() && info.quant.scales == ScaleShape::tensor;
  const bool has_own_permutation = info.permuted && up_projection_of(fusion.members[0]).empty();
  return !has_one_scale && !has_own_permutation && info.n % row_step(info) == 0;
}

FusedLayer alone(const NamedWeight& layer) { return {layer, {layer.name}}; }

FusedLayer with_its_partners(const NamedWeight& layer, const std::map<std::string, const NamedWeight*>& by_name) {
  const std::optional<Fusion> fusion = fusion_with(layer.name);
  if (!fusion) return alone(layer);
  const std::string parent = layer.name.substr(0, layer.name.size() - name_parts(layer.name).back().size());
  FusedLayer fused{{parent + std::string(fusion->name), layer.info}, {}};
  fused.info.n = 0;
  for (const std::string_view member : fusion->members) {
    if (member.empty()) continue;
    const auto found = by_name.find(parent + std::string(member));
    if (found == by_name.end()) return alone(layer);
    const NamedWeight& partner = *found->second;
    WeightInfo like = layer.info;
    if (fusion->name != "gate_up_proj") like.n = partner.info.n;
    if (like != partner.info || !can_join(like, *fusion)) return alone(layer);
    fused.info.n += like.n;
    fused.stored_bytes += partner.stored_bytes;
    fused.sources.push_back(partner.name);
  }
  return fused;
}

}  // namespace

std::vector<FusedLayer> fuse_layers(const std::vector<NamedWeight>& layers, const ConfigTexts& config,
                                    std::optional<bool> fuse) {
  const auto* architecture = std::ranges::find(architectures, text_of(config, "model_type"), &Architecture::model_type);
  const bool is_known = architecture != architectures.end();
  std::vector<FusedLayer> result;
  if (!fuse.value_or(is_known)) {
    std::ranges::transform(layers, std::back_inserter(result), alone);
    return result;
  }

  std::map<std::string, const NamedWeight*> by_name;
  for (const NamedWeight& layer : layers) by_name[layer.name] = &layer;
  std::set<std::string> first_sources;
  for (const NamedWeight& layer : layers) {
    FusedLayer fused = with_its_partners(layer, by_name);
    if (is_known) fused.epilogue = epilogue_of(fused, *architecture, config);
    if (fused.sources.size() == 1 || first_sources.insert(fused.sources.front()).second) {
      result.push_back(std::move(fused));
    }
  }
  return result;
}

std::vector<std::vector<std::string>> permutation_sharers(const std::vector<NamedWeight>& pruned) {
  std::vector<std::vector<std::string>> all;
  std::set<std::string> paired;
  for (const NamedWeight& layer : pruned) {
    all.push_back({layer.name});
    const auto up = std::ranges::find(pruned, up_projection_of(layer.name), &NamedWeight::name);
    if (up == pruned.end() || up->info != layer.info) continue;
    all.back().push_back(up->name);
    paired.insert(up->name);
  }
  std::erase_if(all, [&](const auto& sharers) { return paired.contains(sharers.front()); });
  return all;
}

}  // namespace nmgen
