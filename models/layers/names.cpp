#include "models/layers/names.hpp"

#include <algorithm>
#include <array>
#include <span>

#include <fmt/ranges.h>

#include "support/text.hpp"

namespace nmgen {
namespace {

bool any_among(std::span<const std::string_view> parts, Words words) {
  return std::ranges::find_first_of(parts, words) != parts.end();
}

/// A router may have layers inside it, as `gate.wg` is. Moshi's `gating` is an MLP.
bool is_router(std::string_view part) {
  return mentions_any(part, {"router", "routing"}) || part.ends_with("expert_gate") ||
         is_one_of(part, {"gate", "moe_gate", "gate_network", "gating_network"});
}

const std::array<Fusion, 9> fusions = {{
    {"qkv_proj", {"q_proj", "k_proj", "v_proj"}},
    {"qkv_proj", {"query", "key", "value"}},
    {"qkv_proj", {"q_lin", "k_lin", "v_lin"}},
    {"qkv_proj", {"q", "k", "v"}},
    {"qkv_proj", {"wq", "wk", "wv"}},
    {"gate_up_proj", {"gate_proj", "up_proj"}, true, true},
    {"gate_up_proj", {"gate", "up"}, true, true},
    {"gate_up_proj", {"w1", "w3"}, true, true},
    {"gate_up_proj", {"wi_0", "wi_1"}, true},
}};

bool ends_with_any(std::string_view name, Words endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) {
    return name == ending || name.ends_with(std::string(".").append(ending));
  });
}

}  // namespace

std::string_view special_role(std::string_view name) {
  const std::string lower = lower_case(name);
  const std::vector<std::string_view> parts = name_parts(lower);
  const std::span before_blocks(parts.begin(), std::ranges::find_if(parts, is_number));
  const std::string_view last = parts.back();

  if (any_among(parts, {"pooler"})) return "a pooler";
  if (std::ranges::any_of(parts, is_router)) return "a router";
  if (lower == "output" || any_among(before_blocks, {"lm_head", "head", "cls", "classifier", "pre_classifier", "score",
                                                     "qa_outputs", "embed_out", "output_layer", "vocab_projector"})) {
    return "an output head";
  }
  if (mentions_any(last, {"embed"}) || last.ends_with("_emb") ||
      is_one_of(last, {"emb", "wte", "wpe", "shared", "relative_attention_bias"})) {
    return "an embedding";
  }
  if (last.ends_with("norm") || last.ends_with("bias") || last.ends_with("mask") || last.ends_with("_cached")) {
    return "not a linear layer";
  }
  return {};
}

std::string without_numbers(std::string_view name) {
  std::vector<std::string_view> parts = name_parts(name);
  std::ranges::replace_if(parts, is_number, "*");
  return fmt::to_string(fmt::join(parts, "."));
}

std::string common_name(std::string_view name, std::string_view other) {
  std::vector<std::string_view> parts = name_parts(name);
  std::ranges::transform(
      parts, name_parts(other), parts.begin(),
      [](std::string_view part, std::string_view other_part) { return part == other_part ? part : "*"; });
  return fmt::to_string(fmt::join(parts, "."));
}

std::optional<Fusion> fusion_with(std::string_view layer) {
  const std::vector<std::string_view> parts = name_parts(layer);
  const auto* found = std::ranges::find_if(
      fusions, [&](const Fusion& one) { return std::ranges::count(one.members, parts.back()) > 0; });
  if (found == fusions.end()) return std::nullopt;
  Fusion fusion = *found;
  // Cross-attention's queries come from another x than its keys and values.
  if (!fusion.is_gate_and_up && any_among(parts, {"crossattention", "cross_attn", "encoder_attn", "EncDecAttention"})) {
    if (parts.back() == fusion.members[0]) return std::nullopt;
    fusion = {"kv_proj", {fusion.members[1], fusion.members[2]}};
  }
  const std::string_view parent = layer.substr(0, layer.size() - parts.back().size());
  fusion.name.insert(0, parent);
  for (std::string& member : fusion.members) member.insert(0, parent);
  return fusion;
}

std::string up_projection_of(std::string_view gate) {
  const std::optional<Fusion> fusion = fusion_with(gate);
  return fusion && fusion->shares_permutation && fusion->members[0] == gate ? fusion->members[1] : "";
}

bool begins_block(std::string_view layer) {
  return ends_with_any(layer, {"q_proj", "k_proj", "v_proj", "qkv_proj", "kv_proj", "q_b_proj", "kv_b_proj", "query",
                               "key", "value", "query_key_value", "c_attn", "wq", "wk", "wv"}) ||
         ends_with_any(layer, {"gate_proj", "up_proj", "gate_up_proj", "intermediate.dense", "dense_h_to_4h", "c_fc",
                               "fc1", "linear_fc1", "w1", "w3"});
}

bool ends_block(std::string_view layer) {
  return ends_with_any(layer, {"o_proj", "out_proj", "down_proj", "output.dense", "dense_4h_to_h", "c_proj", "fc2",
                               "linear_fc2", "wo", "w2"});
}

bool is_replicated(std::string_view layer) {
  return ends_with_any(layer, {"q_a_proj", "kv_a_proj_with_mqa"}) || mentions_any(layer, {".indexer."});
}

}  // namespace nmgen
