#include "formats/quant_config.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/ranges.h>

#include "formats/errors.hpp"
#include "formats/json.hpp"
#include "formats/model_choice.hpp"
#include "formats/words.hpp"

namespace nmgen {
namespace {

[[noreturn]] void refuse(std::string_view what) {
  fail("it describes {}, which nmgen cannot read; decode the model with the library that wrote it", what);
}

constexpr std::string_view subject = "the quantisation";

/// In lower case, and empty where it is null or left out.
std::string word(const Json& object, const std::string& key) {
  return field(object, key).is_null() ? "" : lower_case(text_field(object, key, subject));
}

/// The first of `choices` where it is null or left out.
std::string choice(const Json& object, const std::string& key, Words choices) {
  if (field(object, key).is_null()) return std::string(*choices.begin());
  std::string found = word(object, key);
  if (!is_one_of(found, choices)) {
    fail("{}: '{}' is '{}', but must be {}", subject, key, found, fmt::join(choices, " or "));
  }
  return found;
}

bool flag(const Json& object, const std::string& key, bool usual = false) {
  return flag_field(object, key, usual, subject);
}

bool holds_floats(const Json& object) { return choice(object, "type", {"int", "float"}) == "float"; }

/// The first of two spellings that `object` has.
std::string either_key(const Json& object, const char* key, const char* older) {
  return object.contains(older) && !object.contains(key) ? older : key;
}

Number number_type(const Json& object, const std::string& bits_key, bool is_float) {
  const int64_t bits = count_field(object, bits_key, 64, subject);
  if (bits == 8) return is_float ? Number::fp8 : Number::int8;
  if (bits == 4 && !is_float) return Number::int4;
  refuse(fmt::format("weights that are {}-bit {}", bits, is_float ? "floats" : "integers"));
}

/// A size of -1 is the whole row.
void read_group_size(const Json& object, const std::string& key, Quant& quant) {
  if (field(object, key).is_null() || field(object, key) == -1) return;
  quant.scales = ScaleShape::group;
  quant.group = static_cast<int>(count_field(object, key, Shape::max_size, subject));
}

void read_block_size(const Json& size, Quant& quant) {
  if (size != Json::array({Quant::block_size, Quant::block_size})) refuse("scales for blocks of " + size.dump());
  quant.scales = ScaleShape::block;
  quant.group = Quant::block_size;
}

void read_gptq_config(const Json& json, QuantConfig& config) {
  const std::string format = word(json, either_key(json, "checkpoint_format", "format"));
  if (flag(json, "is_marlin_format")) refuse("GPTQ in the format 'marlin'");
  if (!is_one_of(format, {"", "gptq", "gptq_v2"})) refuse("GPTQ in the format '" + format + "'");
  if (field(field(json, "meta"), "quantizer").dump().find("gptqmodel") != std::string::npos) {
    config.gptq_offset = ZeroPointOffset::one_carried;
  }
  if (format == "gptq_v2") config.gptq_offset = ZeroPointOffset::none;
  if (!field(json, "rotation").is_null()) refuse("GPTQ with rotated activations");
  Quant quant{.weights = number_type(json, "bits", false), .zero_points = !flag(json, "sym", true)};
  read_group_size(json, "group_size", quant);
  quant.group_ids = flag(json, "desc_act") && !flag(json, "static_groups") && quant.group > 0;
  config.schemes.push_back({quant});
}

void read_awq_config(const Json& json, QuantConfig& config) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (const std::string order = word(json, key); !order.empty() && order != "gemm") {
      refuse("AWQ in the format '" + order + "'");
    }
  }
  if (word(json, "backend") == "llm-awq") refuse("AWQ in the format of llm-awq");
  Quant quant{.weights = number_type(json, either_key(json, "bits", "w_bit"), false), .zero_points = true};
  read_group_size(json, either_key(json, "group_size", "q_group_size"), quant);
  config.schemes.push_back({quant});
}

void read_fp8_config(const Json& json, QuantConfig& config) {
  Quant quant{.weights = Number::fp8,
              .activations = Number::fp8,
              .scales = ScaleShape::tensor,
              .static_activations = choice(json, "activation_scheme", {"dynamic", "static"}) == "static"};
  if (const Json& size = field(json, "weight_block_size"); !size.is_null()) read_block_size(size, quant);
  config.schemes.push_back({quant, true});
}

/// Whether activation order leaves a `g_idx`. The other kinds put the columns back before they are saved.
bool orders_groups(const Json& weights) {
  if (field(weights, "actorder").is_boolean()) return flag(weights, "actorder");
  const std::string order = choice(weights, "actorder", {"weight", "static", "group", "dynamic"});
  return order == "group" || order == "dynamic";
}

QuantScheme read_config_group(const Json& group) {
  const Json& weights = field(group, "weights");
  Quant quant{.weights = number_type(weights, "num_bits", holds_floats(weights)),
              .zero_points = !flag(weights, "symmetric", true)};
  const std::string strategy = word(weights, "strategy");
  if (strategy == "block") {
    read_block_size(field(weights, "block_structure"), quant);
  } else if (strategy == "tensor") {
    quant.scales = ScaleShape::tensor;
  } else if (strategy == "group" || strategy.empty()) {
    read_group_size(weights, "group_size", quant);
  } else if (strategy != "channel") {
    refuse("scales by the strategy '" + strategy + "'");
  }
  quant.group_ids = orders_groups(weights) && quant.group > 0;

  const Json& inputs = field(group, "input_activations");
  if (inputs.is_null()) return {quant};
  const bool has_bytes = field(inputs, "num_bits").is_null() || count_field(inputs, "num_bits", 64, subject) == 8;
  if (has_bytes && flag(inputs, "symmetric", true)) {
    quant.activations = holds_floats(inputs) ? Number::fp8 : Number::int8;
    quant.static_activations = !flag(inputs, "dynamic");
  }
  return {quant, true};
}

void check_format(const Json& object, Words known) {
  const std::string format = word(object, "format");
  if (!is_one_of(format, {"", "dense"}) && !is_one_of(format, known)) {
    refuse("the compressed-tensors format '" + format + "'");
  }
}

void read_compressed_tensors_config(const Json& json, QuantConfig& config) {
  const Words formats = {"int-quantized",  "float-quantized", "naive-quantized",
                         "pack-quantized", "marlin-24",       "mixed-precision"};
  check_format(json, formats);
  check_format(field(json, "sparsity_config"), {"sparse-bitmask", "sparse-24-bitmask"});
  if (!field(json, "transform_config").empty()) refuse("transforms, such as Hadamard rotations");
  for (const Json& group : field(json, "config_groups")) {
    if (!group.is_object()) fail("each of 'config_groups' must be an object");
    check_format(group, formats);
    if (field(group, "weights").is_null()) continue;
    const QuantScheme scheme = read_config_group(group);
    if (config.schemes.size() > 64) fail("it has more than the limit of 64 different 'config_groups'");
    if (std::ranges::count(config.schemes, scheme) == 0) config.schemes.push_back(scheme);
  }
}

/// Older files name no method.
std::string method_of(const Json& json) {
  if (json.contains("quant_method")) return word(json, "quant_method");
  if (json.contains("load_in_8bit") || json.contains("load_in_4bit")) return "bitsandbytes";
  if (json.contains("w_bit") || json.contains("zero_point")) return "awq";
  if (json.contains("bits")) return json.contains("version") ? "awq" : "gptq";
  return json.contains("config_groups") || json.contains("sparsity_config") ? "compressed-tensors" : "";
}

void read_method(const Json& json, QuantConfig& config) {
  const std::string method = method_of(json);
  if (method == "gptq") return read_gptq_config(json, config);
  if (method == "awq") return read_awq_config(json, config);
  if (method == "fp8") return read_fp8_config(json, config);
  if (method == "compressed-tensors" || method == "sparseml") return read_compressed_tensors_config(json, config);
  refuse(method.empty() ? "a quantisation with no 'quant_method'" : "a model quantised with '" + method + "'");
}

}  // namespace

QuantConfig QuantConfig::read(const std::filesystem::path& path) {
  const Json json = read_json_object(path);
  QuantConfig config{path};
  with_context(path.string(), [&] {
    if (std::ranges::count(quant_config_files, path.filename()) > 0) return read_method(json, config);
    for (const Json* part : {&json, &field(json, "text_config")}) {
      for (const char* key : quant_config_keys) {
        if (!field(*part, key).empty()) return read_method(field(*part, key), config);
      }
    }
  });
  return config;
}

QuantConfig QuantConfig::find(const std::filesystem::path& folder) {
  for (const char* name : {"config.json", quant_config_files[0], quant_config_files[1]}) {
    std::error_code ignored;
    if (!std::filesystem::exists(folder / name, ignored)) continue;
    if (QuantConfig config = read(folder / name); !config.schemes.empty()) return config;
  }
  return {};
}

Quant QuantConfig::only_quant(DType dtype) const {
  if (schemes.empty()) return {};
  if (schemes.size() > 1) {
    fail("{} quantises its layers in {} ways; name the checkpoint instead, or choose with --quant", path.string(),
         schemes.size());
  }
  Quant quant = schemes.front().quant;
  quant.scale_dtype = dtype;
  return with_context(path.string(), [&] { return runnable_quant(quant, dtype); });
}

Quant runnable_quant(Quant described, DType dtype) {
  Quant quant = described;
  if (quant.scales == ScaleShape::block && quant.weights != Number::fp8) quant.scales = ScaleShape::group;
  if (quant.scales == ScaleShape::group) {
    quant.group = std::gcd(quant.group, 128);
    if (quant.group < 32) {
      fail("its scales are for groups of {} columns, and nmgen reads only multiples of 32", described.group);
    }
  } else {
    quant.scale_dtype = DType::fp32;  // The usual type, which holds the others exactly.
  }
  if (quant.zero_points && quant.weights == Number::fp8) fail("its fp8 weights have zero points, which nmgen lacks");
  if (quant.activations != quant.weights || quant.scales == ScaleShape::group || quant.zero_points ||
      dtype == DType::fp32) {
    quant.activations = Number::none;
    quant.static_activations = false;
  }
  return quant;
}

}  // namespace nmgen
