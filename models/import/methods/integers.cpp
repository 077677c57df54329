// The descriptions of GPTQ, AWQ and AutoRound.
#include "models/import/methods/methods.hpp"
#include "models/import/methods/settings.hpp"

namespace nmgen::quant_methods {
namespace {

/// The first of two spellings that `object` has.
std::string either_key(const Json& object, const char* key, const char* older) {
  return object.contains(older) && !object.contains(key) ? older : key;
}

/// What GPTQ and AWQ have in common. `others` are the settings that only the whole model has.
void check_integer_settings(const Json& json, std::string_view others) {
  constexpr std::string_view of_layers =
      "bits group_size sym desc_act static_groups pack_dtype data_type act_bits act_group_size act_sym act_dynamic "
      "act_data_type";
  check_overrides(json, [&](const Json& settings) {
    allow_only(settings, fmt::format("{} {}", of_layers, &settings == &json ? others : ""));
    if (settings.contains("bits")) number_type(settings, "bits", false);
    choice(settings, "pack_dtype", {"int32"});
    choice(settings, "data_type", {"int"});
    if (!field(settings, "act_bits").is_null() && count_field(settings, "act_bits", 64, subject) < 16) {
      refuse("activations that are rounded to 'act_bits'");
    }
  });
}

ZeroPointOffset version_1_offset(const Json& json, const Quant& quant) {
  const std::string writers = field(field(json, "meta"), "quantizer").dump();
  if (!mentions_any(writers, {"gptqmodel"})) return ZeroPointOffset::one;
  if (quant.weights->bits == 3 && quant.zero_points && mentions_any(writers, {"gptqmodel:6.1"}))
    refuse("3-bit zero points from GPTQModel 6.1, whose builds store them in two ways");
  for (int release = 0; release < 7; ++release) {
    if (mentions_any(writers, {fmt::format("gptqmodel:{}.", release)})) return ZeroPointOffset::one_misplaced;
  }
  return ZeroPointOffset::one_carried;
}

}  // namespace

Description read_gptq_config(const Json& json) {
  const std::string format = agreed_word(json, {"checkpoint_format", "format"});
  if (flag(json, "is_marlin_format")) refuse("GPTQ in the format 'marlin'");
  if (!is_one_of(format, {"", "gptq", "gptq_v2"})) refuse("GPTQ in the format '" + format + "'");
  if (!field(json, "rotation").is_null()) refuse("GPTQ with rotated activations ('rotation')");
  check_integer_settings(json, "quant_method method checkpoint_format format is_marlin_format dynamic");
  Quant quant{.weights = number_type(json, "bits", false), .zero_points = !flag(json, "sym", true)};
  read_group_size(json, "group_size", quant);
  quant.group_ids = flag(json, "desc_act") && !flag(json, "static_groups") && quant.group > 0;
  return {.schemes = {{quant}},
          .gptq_offset = format == "gptq_v2" ? ZeroPointOffset::none : version_1_offset(json, quant)};
}

Description read_awq_config(const Json& json) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (const std::string order = word(json, key); !order.empty() && order != "gemm") {
      refuse("AWQ in the format '" + order + "'");
    }
  }
  if (word(json, "backend") == "llm-awq") refuse("AWQ in the format of llm-awq");
  check_integer_settings(json,
                         "quant_method method w_bit q_group_size zero_point version format checkpoint_format dynamic");
  Quant quant{.weights = number_type(json, either_key(json, "bits", "w_bit"), false),
              .zero_points = flag(json, "zero_point", !flag(json, "sym"))};
  if (quant.weights->bits != 4) refuse(fmt::format("AWQ of {} bits", quant.weights->bits));
  read_group_size(json, either_key(json, "group_size", "q_group_size"), quant);
  return {.schemes = {{quant}}};
}

Json from_auto_round(Json json) {
  std::string format = word(json, "packing_format");
  if (format.empty() && word(json, "backend").starts_with("auto_round")) format = word(json, "backend");
  const bool is_awq = is_one_of(format, {"auto_round:auto_awq", "auto_round:awq"});
  const bool is_version_2 = is_one_of(format, {"auto_round", "auto_round:gptqmodel"});
  if (!is_awq && !is_version_2 &&
      !is_one_of(format, {"", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"})) {
    refuse("AutoRound's format '" + format + "'");
  }
  Json overrides = Json::object();
  for (const auto& entry : field(json, "extra_config").items()) {
    const bool is_kept = field(entry.value(), "bits").is_number() && entry.value()["bits"] >= 16;
    overrides[(is_kept ? "-:" : "+:") + entry.key()] = entry.value();
  }
  json.erase("packing_format");
  json.erase("extra_config");
  json["dynamic"] = overrides;
  json["quant_method"] = is_awq ? "awq" : "gptq";
  if (!is_awq) json["checkpoint_format"] = is_version_2 ? "gptq_v2" : "gptq";
  return json;
}

}  // namespace nmgen::quant_methods
