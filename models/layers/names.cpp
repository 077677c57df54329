#include "models/layers/names.hpp"

#include <algorithm>
#include <span>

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

}  // namespace

std::string up_projection_of(std::string_view gate) {
  const std::string_view last = name_parts(gate).back();
  const std::string_view up = last == "gate_proj" ? "up_proj" : last == "gate" ? "up" : last == "w1" ? "w3" : "";
  return up.empty() ? "" : std::string(gate.substr(0, gate.size() - last.size())).append(up);
}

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

}  // namespace nmgen
