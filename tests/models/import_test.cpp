// Masked, compressed and quantised checkpoints, written by hand. tests/python has those of the real libraries.
#include <fmt/ranges.h>

#include "models/checkpoint/packed_model.hpp"
#include "models/pack/pack_model.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/listed_model.hpp"
#include "tests/support/recorded_warnings.hpp"

using namespace nmgen;
namespace fs = std::filesystem;

namespace {

using Floats = std::vector<float>;

/// Each row's codes are 0 to 7, over and over. Its scales are 0.5 and 2, and its stored zero points are 2 and 7.
constexpr const char* gptq_tensors = R"(
fc.qweight I32 8 8 : 0x76543210
fc.qzeros I32 2 1 : 0x22222222 0x77777777
fc.scales F16 2 8 : 0x3800 0x3800 0x3800 0x3800 0x3800 0x3800 0x3800 0x3800 0x4000 0x4000 0x4000 0x4000 0x4000 0x4000 0x4000 0x4000
)";

const std::string gptq_layer = gptq_tensors + std::string(R"(quantize_config.json {"bits": 4, "sym": false})") + '\n';

struct ListedModel {
  TemporaryFolder folder;
  fs::path source = folder / "source";
  fs::path packed = folder / "packed";

  PackedWeight pack(const std::string& listing, ModelChoice choice = {}, bool permute = false) const {
    put_listed_model(source, listing);
    fs::remove_all(packed);
    choice.path = source;
    PackOptions options{choice, packed};
    if (permute) options = {.model = choice, .output = packed, .prune = {{{2, 4}}}, .permute = true};
    pack_model(options);
    return PackedReader(packed).layer("fc").weight;
  }

  Floats first_values(const std::string& listing, size_t count) const {
    const PackedWeight weight = pack(listing);
    Floats values = to_floats(unpack_weight(weight), weight.info.dtype);
    values.resize(count);
    return values;
  }
};

std::string config(std::string_view quantization) {
  return fmt::format("\nconfig.json {{\"quantization_config\": {{{}}}}}\n", quantization);
}

/// It has 192 codes, which are the last of `table` and its first in turn, and three blocks, with scales of 1, 2 and 4.
std::string nf4_layer(const std::string& state, const NumberFormat* table = numbers::nf4) {
  std::string listing = "fc.weight U8 96 1 : 0xf0\nfc.weight.absmax F32 3 : 0x3f800000 0x40000000 0x40800000\n";
  listing += "fc.weight.quant_map F32 16 :";
  for (int index = 0; index < 16; ++index)
    listing += fmt::format(" {}", std::bit_cast<uint32_t>(table->to_float((index - 7) & 15)));
  listing += fmt::format("\nfc.weight.quant_state.bitsandbytes__nf4 U8 {} :", state.size() + 2);
  for (const char letter : '{' + state + '}') listing += fmt::format(" {:d}", letter);
  return listing;
}

}  // namespace

TEST_CASE_METHOD(ListedModel, "GPTQ's zero points are one more than is stored, except in version 2") {
  CHECK(first_values(gptq_layer, 4) == Floats{-1.5, -1, -0.5, 0});
  CHECK(first_values(gptq_tensors + config(R"("quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2")"),
                     4) == Floats{-1, -0.5, 0, 0.5});
}

TEST_CASE_METHOD(ListedModel, "GPTQ's version is stated once, or else shown by symmetric zero points") {
  const auto symmetric = [](const std::string& zeros) {
    return "fc.qweight I32 4 8 : 0x99999999\nfc.scales F16 1 8 : 0x3c00\nfc.qzeros I32 1 1 : " + zeros + '\n';
  };
  CHECK(first_values(symmetric("0x77777777"), 1) == Floats{1});
  CHECK(first_values(symmetric("0x88888888"), 1) == Floats{1});
  CHECK_THROWS_WITH(pack(gptq_tensors), contains("no config says which version fc.qzeros"));
  CHECK_THROWS_WITH(pack(symmetric("0x88888888") + config(R"("bits": 4, "sym": true)")), contains("is of version 2"));

  const std::string version_2 = R"("quantization_config": {"bits": 4, "checkpoint_format": "gptq_v2"})";
  const std::string nested = R"(config.json {"thinker": {"llms": [{)" + version_2 + "}]}}";
  CHECK(first_values(gptq_tensors + nested, 1) == Floats{-1});
  CHECK_THAT(file_contents(packed / "config.json"), !contains("gptq") && contains(R"("quant_method": "nmgen")"));
  CHECK_THROWS_WITH(pack(gptq_layer + nested),
                    contains("thinker.llms.0.quantization_config and") && contains("disagree"));
}

TEST_CASE_METHOD(ListedModel, "fp8 scales multiply or divide as their writer meant") {
  const std::string codes = "fc.weight F8_E4M3 2 8 : 0x40\n";  // 2
  const std::string fours = codes + "fc.weight_scale_inv F32 2 : 0x40800000\n";
  CHECK(first_values(fours + config(R"("quant_method": "fp8")"), 1) == Floats{8});
  CHECK(first_values(fours + config(R"("quant_method": "fp8", "expert_dtype": "fp8")"), 1) == Floats{8});
  CHECK(first_values(fours + config(R"("quant_method": "fp8", "weight_scale_semantics": "inverse")"), 1) ==
        Floats{0.5});
  CHECK_THROWS_WITH(pack(fours), contains("no config says whether fc.weight_scale_inv multiplies"));

  CHECK(first_values(codes + "fc.scale_weight F32 : 0x40800000\nfc.scale_input F32\nscaled_fp8 F8_E4M3 2", 1) ==
        Floats{8});
  CHECK(Checkpoint(packed).find("scaled_fp8") == nullptr);

  const std::string modelopt = config(R"("quant_algo": "FP8", "producer": {"name": "modelopt"})");
  const PackedWeight weight = pack(
      codes + "fc.weight_scale F32 : 0x40800000\nfc.input_scale F32 : 0x3f800000" + modelopt, {.dtype = DType::bf16});
  CHECK(weight.info.quant.text(DType::bf16) == "w8a8-fp8,tensor,static");
  CHECK(to_floats(unpack_weight(weight), DType::bf16) == Floats(16, 8));
}

TEST_CASE_METHOD(ListedModel, "a known form is read under the name of another method that writes it") {
  const auto auto_round = [&](const std::string& format) {
    return first_values(gptq_tensors + config(R"("quant_method": "auto-round", "bits": 4, "sym": false, )" + format),
                        1);
  };
  CHECK(auto_round(R"("packing_format": "auto_round:auto_gptq", "extra_config": {"fc2": {"bits": 16}})") ==
        Floats{-1.5});
  CHECK(auto_round(R"("packing_format": "auto_round")") == Floats{-1});
  CHECK(auto_round(R"("backend": "auto_round:gptqmodel")") == Floats{-1});
  CHECK_THROWS_WITH(auto_round(R"("packing_format": "auto_round:fp8")"), contains("'auto_round:fp8'"));
  CHECK_THROWS_WITH(auto_round(R"("extra_config": {"fc": {"act_bits": 8}})"), contains("'act_bits'"));
  CHECK(first_values(gptq_tensors + config(R"("quant_method": "gptq_marlin", "bits": 4, "sym": false)"), 1) ==
        Floats{-1.5});

  const PackedWeight weight =
      pack("fc.weight F8_E4M3 2 8 : 0x40\nfc.weight_scale F32 2 1 : 0x40800000\nembed_tokens.weight BF16 2 8" +
           config(R"("quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0)"));
  CHECK(weight.info.quant.text(DType::bf16) == "w8a16-fp8");
  CHECK(to_floats(unpack_weight(weight), DType::bf16) == Floats(16, 8));  // The config names no dtype.
}

TEST_CASE_METHOD(ListedModel, "a tensor or a setting that nothing accounts for is refused by name") {
  const std::string plain = "fc.weight BF16 2 8 : 0x3f80 0\n";
  const std::string bytes = "fc.weight I8 2 8\nfc.weight_scale F32 2\n";
  const auto group = [](const std::string& weights) {
    return config(R"("config_groups": {"0": {"weights": {"num_bits": 8, )" + weights + "}}}");
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {gptq_layer + "fc.channel_scales F16 64", "fc.channel_scales belongs to the layer fc"},
      {gptq_layer + "fc.lora_A.weight F16 2 64", "fc.lora_A.weight belongs"},
      {gptq_layer + "fc.input_scale F16 1", "fc.input_scale belongs"},
      {plain + "fc.smoothing F32 8", "fc.smoothing belongs"},
      {bytes + "fc.act_scale F32 8", "fc.act_scale is F32 [8]"},
      {bytes + "fc.output_scale F32 1", "fc.output_scale belongs"},
      {bytes + group(R"("symmetric": false)"), "fc.weight_zero_point is missing"},
      {gptq_tensors + config(R"("bits": 4, "group_size": 32, "desc_act": true)"), "fc.g_idx is missing"},
      {plain + "other.weight F8_E4M3 2 8", "other.weight is F8_E4M3"},
      {plain + "other.weight U32 2 8", "other.weight is U32"},
      {plain + "experts.up I8 2 2 8", "experts.up is I8"},
      {plain + "experts.w13_packed I32 2 2 8", "experts.w13_packed is I32"},
      {plain + "experts.up BF16 2 2 8\nexperts.up_scale F32 2", "experts.up_scale is part"},
      {bytes + group(R"("codebook": "nf8")"), "'codebook'"},
      {bytes + config(R"("quant_method": "fp8", "fmt": "e5m2")"), "'fmt' is 'e5m2'"},
      {bytes + config(R"("quant_method": "fp8", "expert_dtype": "fp4")"), "'expert_dtype' is 'fp4'"},
      {bytes + config(R"("quant_method": "fp8", "weight_scale_semantics": "log")"), "'weight_scale_semantics'"},
      {bytes + R"(config.json {"llm": {"quantization_bit": 4}})", "llm.quantization_bit"},
      {bytes + "metadata _quantization_metadata {}", "_quantization_metadata"},
      {gptq_tensors + config(R"("bits": 4, "interleaved": false)"), "'interleaved'"},
      {gptq_tensors + config(R"("bits": 4, "pack_dtype": "int16")"), "'pack_dtype'"},
      {gptq_tensors + config(R"("bits": 4, "format": "gptq_v2", "checkpoint_format": "gptq")"), "disagree"},
      {gptq_tensors + config(R"("bits": 4, "dynamic": {"+:fc": {"rotation": "hadamard"}})"), "'rotation'"},
      {plain + R"(config.json {"audio_config": {"quantization_config": {"quant_method": "hqq"}}})", "audio_config"},
  };
  for (const auto& [listing, cause] : cases) {
    INFO(listing);
    CHECK_THROWS_WITH(pack(listing), contains(cause));
  }
}

TEST_CASE_METHOD(ListedModel, "what leaves the weights' meaning alone is no obstacle") {
  const std::string plain = "fc.weight BF16 2 8 : 0x3f80 0\n";
  CHECK_NOTHROW(pack(plain + "attn.bias U8 1 1 4 4\nembeddings.position_ids I64 1 4\nfc._extra_state U8 9"));
  CHECK_NOTHROW(pack(plain + "other.weight BF16 2 8 : 0x3f80\nother.gain F32 2"));  // That layer is not converted.
  CHECK_NOTHROW(pack(plain + R"(config.json {"quantization_bit": 0})"));
  CHECK_NOTHROW(pack(gptq_layer + R"(config.json {"num_quantizers": 8, "quantization_config": null})"));
  CHECK_NOTHROW(pack(gptq_tensors + config(R"("bits": 4, "new": null, "dynamic": {"-:x": {}, "y": {"bits": 8}})")));

  const RecordedWarnings warnings;
  pack("fc.weight F8_E4M3 2 8\nfc.weight_scale F32 1\nfc.output_scale F32 1" +
       config(R"("quant_method": "fp8", "kv_cache_scheme": "static")"));
  CHECK_THAT(warnings.messages.at(0), contains("the cache of keys and values"));
}

TEST_CASE_METHOD(ListedModel, "a zero point of 0 borrows from its neighbour in GPTQModel's version 1") {
  const std::string layer = "fc.qweight I32 4 8 : 0\nfc.qzeros I32 1 1 : 0x4444443f\nfc.scales F16 1 8 : 0x3c00";
  const Floats values =
      first_values(layer + config(R"("quant_method": "gptq", "bits": 4, "meta": {"quantizer": ["gptqmodel:2"]})"), 96);
  CHECK(Floats{values[0], values[32], values[64]} == Floats{0, -5, -5});
}

TEST_CASE_METHOD(ListedModel, "3-bit zero points are read as each release of GPTQModel wrote them") {
  const auto first_weights = [&](const std::string& zeros, const std::string& settings) {
    const std::string layer = "fc.qweight I32 3 32\nfc.scales F16 1 32 : 0x3c00\nfc.qzeros I32 1 3 : " + zeros;
    const Floats values = first_values(layer + config(R"("bits": 3, )" + settings), 32 * 32);
    return Floats{values[0], values[32], values[10 * 32], values[31 * 32]};
  };
  const auto from = [](std::string_view release) {
    return fmt::format(R"("sym": false, "meta": {{"quantizer": ["gptqmodel:{}"]}})", release);
  };
  // The zero points are 4, but for a first of 0.
  CHECK(first_weights("0xdb6db6df 0xb6db6db6 0x6db6db6d", from("7.0.0")) == Floats{0, -4, -4, -4});
  CHECK(first_weights("0xfffffffc 0xb6db6db7 0x49249249", from("2.2.0")) == Floats{0, -4, -4, -4});
  CHECK(first_weights("0 0xb6db6db7 0x49249249", R"("sym": true)") == Floats(4, -4));
  CHECK_THROWS_WITH(first_weights("0", from("6.1.0-dev")), contains("GPTQModel 6.1"));
}

TEST_CASE_METHOD(ListedModel, "NVFP4's tensor scale multiplies or divides as its writer meant") {
  const std::string scales = " U8 2 8 : 0xf2\nfc.weight_scale F8_E4M3 2 1 : 0x40\n";  // Codes of 1 and -6, times 2.
  CHECK(first_values("fc.weight" + scales + "fc.weight_scale_2 F32 : 0x40800000" + config(R"("quant_algo": "NVFP4")"),
                     2) == Floats{8, -48});
  CHECK(first_values("fc.weight_packed" + scales + "fc.weight_global_scale F32 1 : 0x40800000" +
                         config(R"("config_groups": {"0": {"weights": {"num_bits": 4, "type": "float", )"
                                R"("strategy": "tensor_group", "group_size": 16}}})"),
                     2) == Floats{0.5, -3});
}

TEST_CASE_METHOD(ListedModel, "NF4's blocks run on from one row into the next") {
  const PackedWeight weight = pack(nf4_layer(R"("blocksize": 64, "shape": [2, 96])"));
  CHECK(weight.info.quant.text(weight.info.dtype) == "w4a16-nf4,group=32");
  CHECK(to_floats(weight.scales.bytes, DType::fp32) == Floats{1, 1, 2, 2, 4, 4});
  CHECK(first_values(nf4_layer(R"("blocksize": 64, "shape": [2, 96])"), 2) == Floats{1, -1});
}

TEST_CASE_METHOD(ListedModel, "narrow codes that are damaged or only partly understood are refused with the cause") {
  const std::string nvfp4 = config(R"("quant_algo": "NVFP4")") + "fc.weight U8 2 16\n";
  const std::string outer = "fc.weight_scale_2 F32 : 0x3f800000\n";
  const std::string mxfp4 = config(R"("quant_method": "mxfp4")");
  const std::string blocks = mxfp4 + "experts.down_proj_blocks U8 1 32 1 16\n";
  const auto widths = [](int first, int second) {
    return config(fmt::format(R"("config_groups": {{"0": {{"weights": {{"num_bits": {}}}}}, )"
                              R"("1": {{"weights": {{"num_bits": {}}}}}}})",
                              first, second));
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {nvfp4 + "fc.weight_scale F8_E4M3 2 2", "neither a weight_global_scale nor a weight_scale_2"},
      {nvfp4 + outer + "fc.weight_scale F8_E4M3 2 2\nfc.weight_global_scale F32 : 0x3f800000",
       "fc.weight_scale_2 belongs"},
      {nvfp4 + "fc.weight_scale F8_E4M3 2 2\nfc.weight_global_scale F32", "is 0, which is no scale"},
      {nvfp4 + "fc.weight_scale F8_E4M3 2 2\nfc.weight_scale_2 F32 2", "must be one scale"},
      {nvfp4 + outer + "fc.weight_scale F8_E4M3 128 4", "must be F8_E4M3 [2, 2]"},
      {nvfp4 + outer + "fc.weight_scale F8_E4M3 2 2 : 0x38 0x7f", "row 0, group 1 has the scale nan"},
      {nvfp4 + outer + "fc.weight_scale F8_E4M3 2 2 : 0xb8", "has the scale -1"},
      {nvfp4 + outer + "fc.weight_scale F32 2 2", "FP4's scales must be"},
      {nvfp4 + "fc.weight_scale U8 2 1", "no config describes MXFP4"},
      {mxfp4 + "fc.weight U8 2 16\nfc.weight_scale U8 2 1 : 255", "has the scale nan"},
      {mxfp4 + "fc.weight U8 2 16 : 7\nfc.weight_scale U8 2 1 : 254", "too large for fp32"},
      {blocks, "experts.down_proj_scales is missing"},
      {blocks + "experts.down_proj_scales U8 1 32 2", "must be U8 [1, 32, 2, 16]"},
      {blocks + "experts.down_proj_scales U8 1 32 1", "experts.down_proj_scales is part of"},
      {nf4_layer(R"("blocksize": 64, "shape": [4, 48])"), "rows of 48 columns"},
      {nf4_layer(R"("blocksize": 64, "shape": [2, 128])"), "one column of 128 bytes"},
      {nf4_layer(R"("blocksize": 32, "shape": [2, 96])"), "must be F32 [6]"},
      {nf4_layer(R"("blocksize": 64, "shape": [1, 2, 96])"), "no matrix's"},
      {nf4_layer(R"("blocksize": 64, "shape": [2, 96], "rotated": true)"), "'rotated'"},
      {nf4_layer(R"("blocksize": 64, "shape": [2, 96])", numbers::int4), "not NF4's table"},
      {widths(7, 8) + "fc.weight_packed I32 1 16\nfc.weight_shape I64 2 : 1 64\nfc.weight_scale F32 1",
       "which of 2 packings"},
      {widths(2, 3) + "fc.weight I8 1 8 : 4\nfc.weight_scale F32 1", "outside the 3 bits"},
      {"fc.qweight I32 4 32\nfc.qzeros I32 1 3\nfc.scales F16 1 32", "no whole number of 3-bit codes"},
  };
  for (const auto& [listing, cause] : cases) {
    INFO(listing);
    CHECK_THROWS_WITH(pack(listing), contains(cause));
  }
}

TEST_CASE_METHOD(ListedModel, "g_idx gives each column its group, and is dropped if they are in order") {
  const std::string layer = gptq_layer;
  CHECK(first_values(layer + "fc.g_idx I32 64 : 1 0", 4) == Floats{-16, -1, -12, 0});
  std::string in_order = layer + "fc.g_idx I32 64 :";
  for (int column = 0; column < 64; ++column) in_order += column < 32 ? " 0" : " 1";
  CHECK(pack(in_order).info.quant.text(DType::fp16) == "w4a16,group=32,zero-points");
}

TEST_CASE_METHOD(ListedModel, "a group of 256 becomes two of 128 with the same scale") {
  const PackedWeight weight = pack("fc.weight I8 1 512 : 3\nfc.weight_scale F16 1 2 : 0x3c00 0x4000");
  CHECK(weight.info.quant.text(DType::fp16) == "w8a16-int8,group=128");
  CHECK(to_floats(weight.scales.bytes, DType::fp16) == Floats{1, 1, 2, 2});
}

TEST_CASE_METHOD(ListedModel, "codes at 2:4 take the places that plain values take, however full a group is") {
  const int64_t k = GENERATE(88, 92);  // Rows of whole bytes of positions are packed in a way of their own.
  Floats values;
  for (unsigned occupied = 0; std::ssize(values) < 3 * k; occupied = (occupied + 1) % 16) {
    if (std::popcount(occupied) > 2) continue;
    for (unsigned place = 0; place < 4; ++place) values.push_back((occupied >> place & 1) * (place + 1));
  }
  const PackedWeight coded =
      pack(fmt::format("fc.weight I8 3 {} : {}\nfc.weight_scale F16 1 : 0x3c00", k, fmt::join(values, " ")),
           {.pattern = Pattern{2, 4}});
  const PackedWeight plain = pack_weight(from_floats(values, DType::fp16), {3, k, DType::fp16, {2, 4}}, "fc");
  CHECK(copy_of(coded.metadata.bytes) == copy_of(plain.metadata.bytes));
  CHECK(unpack_weight(coded) == unpack_weight(plain));
}

TEST_CASE_METHOD(ListedModel, "codes are never rounded again, though the activations of a quant may be chosen") {
  const std::string bytes = "fc.weight I8 2 64 : 3 -128\nfc.weight_scale BF16 2 1 : 0x3f80";
  const PackedWeight weight = pack(bytes, {.quant = "w8a8-int8"});
  CHECK(weight.info.quant.text(DType::bf16) == "w8a8-int8");
  CHECK(copy_of(weight.values.bytes) == copy_of(Checkpoint(source).find("fc.weight")->bytes));
  CHECK_THROWS_WITH(pack(bytes, {.quant = "w4a16"}), contains("fc: it is w8a16-int8 already") && contains("unpack"));
  CHECK_THROWS_WITH(pack(gptq_layer, {.quant = "w4a16,group=64"}), contains("would round it again"));
  CHECK_THROWS_WITH(pack(gptq_layer, {}, /*permute=*/true), contains("leave out --permute"));
  CHECK_THROWS_WITH(pack(gptq_layer, {.pattern = Pattern{2, 4}}), contains("fc.weight is not 2:4: row 0, columns 0"));
}

TEST_CASE_METHOD(ListedModel, "a form that is not read is refused by name, and nothing is written") {
  const std::string plain = "fc.weight BF16 2 8 : 0x3f80 0\n";
  const std::string compressed = R"("quant_method": "compressed-tensors", )";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {plain + config(R"("quant_method": "hqq")"), "'hqq'"},
      {"fc.weight U8 13\nfc.weight.pattern U8 3\n", "nmgen.save(nmgen.load(folder), path)"},
      {"fc.weight.pattern U8 3\n", "load_state_dict"},
      {plain + config(R"("load_in_4bit": true)"), "bitsandbytes' fp4 type"},
      {plain + config(R"("load_in_8bit": true)"), "bitsandbytes' 8-bit type"},
      {plain + config(R"("quant_algo": "NVFP4_SVD")"), "NVFP4_SVD"},
      {plain + config(R"("quant_method": "awq", "bits": 3)"), "AWQ of 3 bits"},
      {plain + config(R"("quant_method": "awq", "bits": 8)"), "AWQ of 8 bits"},
      {plain + config(R"("quant_method": "gptq", "bits": 1)"), "1-bit integers"},
      {plain + config(R"("quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin")"), "format 'marlin'"},
      {plain + config(R"("quant_method": "awq", "bits": 4, "version": "GEMV")"), "AWQ in the format 'gemv'"},
      {plain + config(R"("quant_method": "fp8", "weight_block_size": [1, 32])"), "blocks of [1,32]"},
      {plain + config(compressed + R"("format": "mxfp6-pack-quantized")"), "'mxfp6-pack-quantized'"},
      {plain + config(compressed + R"("transform_config": {"config_groups": {}})"), "Hadamard"},
      {plain + config(R"("quant_method": "gptq", "bits": 4)"), "no tensors are in a form that nmgen reads"},
      {plain + "fc.weight.quant_state.bitsandbytes__fp4 U8 1", "bitsandbytes fp4"},
      {plain + "fc.pre_quant_scale F32 8", "ModelOpt AWQ"},
      {plain + "fc.weight_global_scale F32 1", "fc.weight_global_scale is part of"},
      {plain + "fc.weight_scale F32 1", "save_compressed=False"},
      {plain + "other.weight_packed I32 1 1", "other.weight_packed is part of"},
      {plain + "other.weight_mask F32 1 1", "other.weight_mask is part of"},
      {"fc.weight F8_E5M2 2 8\nfc.weight_scale F32 1", "F8_E5M2"},
      {"fc.weight I8 2 32\nfc.weight_scale F32 2 2", "groups of 16"},
      {"fc.qweight I32 2 32\nfc.qzeros I32 1 9\nfc.scales F16 1 32", "2 to 8 bits"},
  };
  for (const auto& [listing, cause] : cases) {
    INFO(listing);
    CHECK_THROWS_WITH(pack(listing), contains("source") && contains(cause));
    CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
  }
}

TEST_CASE_METHOD(ListedModel, "a weight whose parts are missing, damaged or at odds is refused with the cause") {
  const std::string gptq = gptq_layer;
  const std::string bitmask = "fc.compressed F16 2 4 : 0x3c00\nfc.shape I64 2 1 : 2 8\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"fc.qweight I32 8 8\nfc.scales F16 2 8", "fc.qzeros is missing"},
      {gptq + "fc.weight F16 8 64", "a tensor fc.weight as well"},
      {gptq + "fc.g_idx I32 64 : 0 2", "column 1 in group 2"},
      {gptq + "fc.g_idx I32 64 : 0 1 1", "too many columns in group 1"},
      {gptq + "fc.g_idx I32 63", "must be I32 or I64 [64]"},
      {"fc.weight I8 1 8 : 1\nfc.weight_scale F32 1 : 0x7fc00000", "has the scale nan"},
      {"fc.weight I8 1 8 : 127\nfc.weight_scale F16 1 : 0x7000", "too large for fp16"},
      {"fc.weight F8_E4M3 1 8 : 0 0x7f\nfc.weight_scale F32 1", "row 0, column 1 is NaN"},
      {bitmask + "fc.bitmask U8 2 1 : 0x37", "another number of values"},
      {bitmask + "fc.bitmask U8 2 2", "must be U8 [2, 1]"},
      {bitmask + "fc.bitmask U8 2 1 : 0x33\nfc.row_offsets I64 2 : -1 4", "another number of values"},
      {"fc.weight_orig F32 1 8\nfc.weight_mask F32 1 8 : 0x3f000000", "a mask holds only 0 and 1"},
      {"fc.weight_packed I32 1 128\nfc.meta I16 1 128 : 5\nfc.scale_packed F16 1 64", "names column 1 twice"},
  };
  for (const auto& [listing, cause] : cases) {
    INFO(listing);
    CHECK_THROWS_WITH(pack(listing), contains(cause));
  }
}

TEST_CASE_METHOD(ListedModel, "every model that seeds the fuzzer is sound") {
  int count = 0;
  for (const fs::path& seed : fs::directory_iterator(NMGEN_SOURCE_DIR "/tests/fuzz/seeds/model")) {
    INFO(seed);
    put_listed_model(source, file_contents(seed));
    CHECK_NOTHROW(unpack_model(source, folder / std::to_string(++count)));
  }
  CHECK(count > 0);
}
