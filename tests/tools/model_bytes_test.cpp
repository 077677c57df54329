// The same checkpoint and options always give the same packed file, and it unpacks to the same weights.
#include <iterator>

#include <xxhash.h>

#include "tests/support/catch.hpp"
#include "tests/support/listed_model.hpp"
#include "tests/support/nmgen_command.hpp"

namespace {

struct RecordedBytes {
  /// The hashes of the packed weights, and of those that they unpack to.
  std::string hashes(const std::string& options) const {
    std::vector<std::string> pack = {"pack", model, "-o", folder / "packed"};
    std::istringstream words(options);
    pack.insert(pack.end(), std::istream_iterator<std::string>(words), {});
    output_of(pack);
    output_of({"unpack", folder / "packed", "-o", folder / "unpacked"});
    const auto hash = [&](const char* file) {
      const std::string bytes = file_contents(folder / file);
      return XXH3_64bits(bytes.data(), bytes.size());
    };
    return fmt::format("{:016x} {:016x}", hash("packed/nmgen-model.safetensors"), hash("unpacked/model.safetensors"));
  }

  TemporaryFolder folder;
  std::filesystem::path model = folder / "model";
};

TestTensor seeded(const std::string& name, int64_t n, int64_t k, uint64_t seed, bool is_sparse = false) {
  std::vector<float> values = random_floats(n * k, seed);
  for (int64_t i = 0; is_sparse && i < n * k; ++i) values[i] *= (i / k + i % k) % 4 < 2 ? 1 : 0;
  return float_tensor(name, {n, k}, values, nmgen::DType::bf16);
}

}  // namespace

TEST_CASE_METHOD(RecordedBytes, "a plain checkpoint packs to its recorded bytes") {
  const auto [options, expected] = GENERATE(table<std::string, std::string>({
      {"", "40b733c142a25917 7e0d7c82db7dba0e"},
      {"--prune 2:4 --dtype fp16", "c11f37e93a7fb55f e97b5d47258d0922"},
      {"--prune 8:32/16x2 --prune *.down_proj=3:8", "1616da3988e2120d e21c47783a5181fd"},
      {"--prune 1:4 --pattern 2:4 --dtype fp32", "60e45eceff98a38c e13b8ecaa69a8931"},
      {"--prune 2:4 --permute --quant w4a16,group=32", "50de332ae3892104 102958bf19f5b758"},
      {"--quant w4a16,zero-points,group-ids,scales=fp32", "d3829faf2fb2f8d0 f061d9c022e505b3"},
      {"--quant w8a16-int8,tensor,zero-points", "2eb02503ea9fdbd8 1f36ec47341b26a4"},
      {"--quant w8a16-fp8,group=64", "ccd060c210e06170 f791dfc2b1c605f6"},
      {"--prune 6:8 --quant w8a8-int8,outliers", "a69a78946191474c e8c559e057324eb4"},
      {"--quant w8a8-fp8,block,static --input-scale 0.01", "8531889597976915 76da8b1f974e6f1c"},
      {"--quant w4a8-int8", "53f732614ccb2eeb 744e89e96cc019a9"},
      {"--prune 2:4 --quant w4a8-fp8,group=64", "6f59af4e4af95ffd 88b4736be66a8b79"},
  }));
  CAPTURE(options);
  put_checkpoint(model / "model.safetensors",
                 {seeded("h.0.gate_proj.weight", 32, 64, 1), seeded("h.0.up_proj.weight", 32, 64, 2),
                  seeded("h.0.down_proj.weight", 131, 203, 3, /*is_sparse=*/true), seeded("lm_head.weight", 5, 64, 4),
                  float_tensor("h.0.down_proj.bias", {131}, random_floats(131, 5))});
  CHECK(hashes(options) == expected);
}

TEST_CASE_METHOD(RecordedBytes, "an imported checkpoint packs to its recorded bytes") {
  const auto [form, options, expected] = GENERATE(table<std::string, std::string, std::string>({
      {"gptq", "", "bdc0d31d037ee5c3 e7032ee3ae8c483d"},
      {"awq", "--prune 2:4", "56caa3bc54ae3f80 25529d26df48cf77"},
      {"block_fp8", "", "0c31d125638e31ed d5ad587489e8339c"},
      {"marlin_24", "", "ee11f738534a9369 192d17b2b0206826"},
      {"pack_quantized", "--prune 3:8", "43d52102c2dee3eb 32ffa9e9a743303a"},
  }));
  CAPTURE(form, options);
  put_listed_model(model, file_contents(NMGEN_SOURCE_DIR "/tests/fuzz/seeds/model/" + form));
  CHECK(hashes(options) == expected);
}
