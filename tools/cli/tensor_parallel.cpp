#include "tools/cli/tensor_parallel.hpp"

#include <sstream>

#include "formats/weight/packed_weight.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

// How the names of such layers end.
constexpr std::string_view block_beginners =
    "q_proj k_proj v_proj qkv_proj kv_proj gate_proj up_proj gate_up_proj query key value query_key_value "
    "intermediate.dense dense_h_to_4h c_attn c_fc fc1 wq wk wv w1 w3 lm_head";
constexpr std::string_view block_enders = "o_proj out_proj down_proj output.dense dense_4h_to_h c_proj fc2 wo w2";

bool ends_with_any(std::string_view name, std::string_view endings) {
  std::istringstream words{std::string(endings)};
  for (std::string ending; words >> ending;) {
    if (name == ending || name.ends_with('.' + ending)) return true;
  }
  return false;
}

/// Why `size` cannot be cut into parts of whole `step`s, or nothing if it can.
std::string obstacle(int64_t size, std::string_view what, int gpus, int64_t step) {
  if (size % (gpus * step) == 0) return {};
  return fmt::format("its {} {} do not make {} equal parts{}", size, what, gpus,
                     step > 1 ? fmt::format(" that are multiples of {}", step) : "");
}

std::string obstacle_in_outputs(const WeightInfo& info, int gpus) {
  return obstacle(info.n, "outputs", gpus, row_step(info));
}

std::string obstacle_in_inputs(const WeightInfo& info, int gpus) {
  if (info.permuted) return "its inputs are permuted";
  if (info.quant.group_ids) return "group-ids scatter its groups over its inputs";
  return obstacle(info.k, "inputs", gpus, column_step(info));
}

}  // namespace

std::vector<LayerKind> tensor_parallel_parts(const std::vector<LayerKind>& layers, int gpus) {
  if (gpus == 1) return layers;
  std::vector<LayerKind> parts;
  for (const LayerKind& layer : layers) {
    const size_t before = parts.size();
    std::string reason;
    const auto split = [&](int64_t WeightInfo::*size, std::string found) {
      if (found.empty()) parts.emplace_back(layer).info.*size /= gpus;
      reason = std::move(found);
    };
    if (!ends_with_any(layer.name, block_enders)) split(&WeightInfo::n, obstacle_in_outputs(layer.info, gpus));
    if (!ends_with_any(layer.name, block_beginners)) split(&WeightInfo::k, obstacle_in_inputs(layer.info, gpus));
    if (parts.size() == before) {
      fail("--tp {} cannot split {}, since {}; leave it out with --skip, and name its part with --shape", gpus,
           layer.name, reason);
    }
  }
  return parts;
}

}  // namespace nmgen
