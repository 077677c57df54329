// Which layers run as one kernel.
#include "models/layers/fusion.hpp"

#include <fmt/core.h>

#include "formats/weight/linear_spec.hpp"
#include "tests/support/catch.hpp"

using namespace nmgen;

namespace {

using Lines = std::vector<std::string>;

WeightInfo info_of(int64_t n, std::string_view pattern = "2:4", std::string_view quant = "none") {
  return {n, 128, DType::bf16, Pattern::parse(pattern), Quant::parse(quant, DType::bf16)};
}

Lines fused_block(const WeightInfo& info, const ConfigTexts& config, std::optional<bool> fuse = std::nullopt) {
  std::vector<ModelLayer> layers;
  for (const char* name : {"h.q_proj", "h.k_proj", "h.v_proj", "h.gate_proj", "h.up_proj"}) {
    layers.push_back({name, info});
  }
  Lines lines;
  for (const ModelLayer& layer : fuse_layers(layers, config, fuse)) {
    lines.push_back(fmt::format("{} {} {}{}", layer.name, layer.info.n, name_of(layer.epilogue.activation),
                                layer.epilogue.gated ? " gated" : ""));
  }
  return lines;
}

}  // namespace

TEST_CASE("layers are joined in a known architecture, and in another only on request") {
  const ConfigTexts llama = {{"model_type", "llama"}};
  const ConfigTexts other = {{"model_type", "other"}, {"hidden_act", "silu"}};
  CHECK(fused_block(info_of(64), llama) == Lines{"h.qkv_proj 192 none", "h.gate_up_proj 128 silu gated"});
  CHECK(fused_block(info_of(64), llama, false).size() == 5);
  CHECK(fused_block(info_of(64), other).size() == 5);
  CHECK(fused_block(info_of(64), other, true) == Lines{"h.qkv_proj 192 none", "h.gate_up_proj 128 none"});
}

TEST_CASE("a gate is applied in the kernel only if that has its activation, and its rows share nothing") {
  const auto gate = [](const WeightInfo& info, const std::string& activation) {
    return fused_block(info, {{"model_type", "llama"}, {"hidden_act", activation}}).back();
  };
  CHECK(gate(info_of(64), "gelu_new") == "h.gate_up_proj 128 gelu_tanh gated");
  CHECK(gate(info_of(64), "relu2") == "h.gate_up_proj 128 none");
  CHECK(gate(info_of(64, "8:32/32x1"), "silu") == "h.gate_up_proj 128 none");
  CHECK(gate(info_of(48, "8:32/32x1"), "silu") == "h.up_proj 48 none");
  CHECK(gate(info_of(64, "2:4", "w8a16-int8,tensor"), "silu") == "h.up_proj 64 none");
}

TEST_CASE("only a gate and an up projection that are alike share a permutation") {
  const std::vector<ModelLayer> layers = {
      {"a.up_proj", info_of(64)}, {"a.gate_proj", info_of(64)}, {"b.w1", info_of(64)}, {"b.w3", info_of(64, "1:4")}};
  CHECK(permutation_sharers(layers) == std::vector<Lines>{{"a.gate_proj", "a.up_proj"}, {"b.w1"}, {"b.w3"}});
}
