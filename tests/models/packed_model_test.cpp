// Packing and unpacking whole models.
#include "models/checkpoint/packed_model.hpp"

#include <cmath>
#include <set>
#include <utility>

#include "formats/weight/packing.hpp"
#include "models/pack/pack_model.hpp"
#include "support/errors.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace nmgen;
namespace fs = std::filesystem;

namespace {

using Floats = std::vector<float>;
using Names = std::set<std::string>;

Names files_below(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory() || fs::is_empty(entry)) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

bool same_contents(const fs::path& a, const fs::path& b) { return file_contents(a) == file_contents(b); }

struct Files {
  TemporaryFolder folder;
  fs::path source = folder / "source";
  fs::path packed = folder / "packed";
  fs::path unpacked = folder / "unpacked";

  std::vector<std::byte> matrix(std::string_view layer) const {
    return unpack_weight(PackedReader(packed).layer(layer).weight);
  }
};

}  // namespace

TEST_CASE_METHOD(Files, "a file comes back byte for byte, with its metadata and its tensors of every type") {
  std::vector<TestTensor> tensors = {weight_tensor("h.10.fc.weight", 37, 7392),
                                     weight_tensor("h.2.fc.weight", 1100, 512, "8:32/32x1", DType::fp16),
                                     weight_tensor("plain", 64, 256, "3:32", DType::fp32),
                                     weight_tensor("h.3.fc.weight", 8, 8, "dense"),
                                     weight_tensor("lm_head.weight", 8, 8),
                                     float_tensor("h.10.fc.bias", {37}, Floats(37, 1.5)),
                                     float_tensor("scalar", {}, {-0.0F}),
                                     float_tensor("empty.weight", {0, 4}, {})};
  for (const char* type : {"BOOL", "U8", "I16", "I64", "F64", "C64", "F8_E4M3", "F8_E8M0", "F6_E2M3", "F4"}) {
    const TensorInfo info{type, type, {3, 4}};
    tensors.push_back({info, std::vector(info.size_in_bytes(), std::byte{1})});
  }
  put_checkpoint(source, tensors, {{"format", "pt"}, {"note", "\"naïve\"\n"}});
  pack_model({{source}, packed});
  CHECK(fs::file_size(packed) < fs::file_size(source) / 2);

  const PackedReader reader(packed);
  CHECK(reader.layer_names() == std::vector<std::string>{"h.2.fc", "h.10.fc", "plain"});
  CHECK(reader.info("h.2.fc") == WeightInfo{1100, 512, DType::fp16, {8, 32, 32, 1}});
  CHECK(to_floats(reader.layer("h.10.fc").bias.bytes, DType::bf16) == Floats(37, 1.5));
  CHECK(reader.layer("plain").bias.bytes.empty());
  CHECK_THROWS_WITH(reader.layer("lm_head"), contains("no packed layer named 'lm_head'"));
  CHECK(model_layers({.path = packed, .skip = {"plain"}}).size() == 2);

  unpack_model(packed, unpacked);
  CHECK(same_contents(source, unpacked));
}

TEST_CASE_METHOD(Files, "a sharded folder packs to a folder with its companions and no dense copy, and comes back") {
  put_checkpoint(source / "model-1.safetensors", {weight_tensor("h.0.fc.weight", 8, 64)});
  put_checkpoint(source / "model-2.safetensors", {float_tensor("h.0.fc.bias", {8}, Floats(8, 2), DType::bf16)});
  put_file(source / "model.safetensors.index.json", R"({
  "metadata": {
    "total_parameters": 520,
    "total_size": 1040
  },
  "weight_map": {
    "h.0.fc.bias": "model-2.safetensors",
    "h.0.fc.weight": "model-1.safetensors"
  }
}
)");
  const Names companions = {"config.json", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"};
  for (const std::string& name : companions) put_file(source / name, "{ }");
  put_file(source / "vocab.txt", "words");
  Names original = files_below(source);
  for (const char* name : {"pytorch_model.bin", "tf_model.h5", "onnx/config.json", "original/0.pth", ".git/HEAD"}) {
    put_file(source / name, "dense");
  }

  CHECK(pack_model({{source}, packed / ""}).summary.files_left_out.size() == 5);
  Names expected = companions;
  expected.insert(
      {"vocab.txt", "nmgen-model-1.safetensors", "nmgen-model-2.safetensors", "nmgen-model.safetensors.index.json"});
  CHECK(files_below(packed) == expected);
  CHECK_THAT(file_contents(packed / "config.json"), contains(R"("weights": "nmgen-model.safetensors.index.json")"));
  CHECK(to_floats(PackedReader(packed).layer("h.0.fc").bias.bytes, DType::bf16) == Floats(8, 2));
  CHECK_THROWS_WITH(PackedReader(packed / "nmgen-model-1.safetensors"), contains("lacks the tensor h.0.fc.bias"));

  unpack_model(packed, unpacked);
  CHECK(files_below(unpacked) == original);
  for (const std::string& name : original) CHECK(same_contents(source / name, unpacked / name));
}

TEST_CASE_METHOD(Files, "GPT-2's Conv1D is packed as [n, k], and comes back as [k, n]") {
  const std::vector<std::byte> weight = weight_tensor("w", 120, 40).bytes;
  put_file(source / "config.json", R"({"model_type": "gpt2"})");
  put_checkpoint(source / "model.safetensors",
                 {{{"h.0.attn.c_attn.weight", "BF16", {40, 120}}, transpose(weight, 120, 40, DType::bf16)}});
  pack_model({{source}, packed});
  CHECK(PackedReader(packed).info("h.0.attn.c_attn") == WeightInfo{120, 40, DType::bf16, {2, 4}});
  CHECK(matrix("h.0.attn.c_attn") == weight);
  unpack_model(packed, unpacked);
  CHECK(same_contents(source / "model.safetensors", unpacked / "model.safetensors"));
}

TEST_CASE_METHOD(Files, "a square layer is a Conv1D if its block's biases say so, or else its own config") {
  const auto is_transposed = [&](const std::string& config, const std::string& block,
                                 std::vector<TestTensor> tensors = {}) {
    tensors.push_back(weight_tensor(block + ".0.attn.c_proj.weight", 8, 8, "dense"));
    put_file(source / "config.json", config);
    put_checkpoint(source / "model.safetensors", tensors);
    fs::remove_all(packed);
    pack_model({{source}, packed, {{{2, 4}}}});
    return PackedReader(packed).shards()[0].header.layers.at(0).transposed;
  };
  const std::string pair = R"({"encoder": {"model_type": "gpt_bigcode"}, "decoder": {"model_type": "gpt2"}})";
  CHECK(is_transposed(pair, "decoder.transformer.h"));
  CHECK_FALSE(is_transposed(pair, "encoder.h"));
  CHECK(is_transposed(R"({"thinker": {"text_config": {"model_type": "gpt2"}}})", "language_model.h"));

  const auto with_bias = [](int64_t size) {
    return std::vector{weight_tensor("h.0.mlp.c_fc.weight", 8, 32),
                       float_tensor("h.0.mlp.c_fc.bias", {size}, Floats(size))};
  };
  CHECK(is_transposed(R"({"model_type": "its_own"})", "h", with_bias(32)));
  CHECK_FALSE(is_transposed(R"({"model_type": "gpt2"})", "h", with_bias(8)));
}

TEST_CASE_METHOD(Files, "only pruning removes a weight, and a wider pattern may store the result") {
  const TestTensor dense = weight_tensor("fc.weight", 700, 1000, "dense");
  put_checkpoint(source, {dense});
  CHECK_THROWS_WITH(pack_model({{source}, packed}), contains("nothing to pack") && contains("--prune"));
  CHECK_THROWS_WITH(pack_model({{.path = source, .skip = {"*"}}, packed}), contains("nothing to pack"));

  const Pattern prune = Pattern::parse(GENERATE("2:4", "1:4", "1:4/3x1"));
  pack_model({{.path = source, .pattern = Pattern{2, 4}}, packed, {{prune}}});
  CHECK(PackedReader(packed).info("fc").pattern == Pattern{2, 4});
  CHECK((matrix("fc") ==
         unpack_weight(pack_rows({{dense.bytes}, {700, 1000, DType::bf16, prune}, "fc"}, largest_blocks))));
}

TEST_CASE_METHOD(Files, "a dtype converts the packed layers, their biases and the config, and nothing else") {
  const auto pack_with = [&](float weight, float bias, float norm = 1) {
    put_checkpoint(source / "model.safetensors",
                   {float_tensor("h.0.fc.weight", {1, 8}, {0.1F, -1e-30F, 0, 0, 0, 1, 0, weight}),
                    float_tensor("h.0.fc.bias", {1}, {bias}), float_tensor("norm.weight", {1}, {norm})});
    pack_model({{.path = source, .dtype = DType::fp16}, packed});
  };
  put_file(source / "config.json", R"({"model_type": "bert", "torch_dtype": "float32"})");
  CHECK_THROWS_WITH(pack_with(1e5, 1), contains("h.0.fc.weight: row 0, column 7 is 100000") && contains("fp16"));
  CHECK_THROWS_WITH(pack_with(1, -1e5), contains("h.0.fc.bias: element 0"));
  CHECK_THROWS_WITH(pack_with(1, 1, 1e5), contains("norm.weight: element 0"));  // A loader would cast it.
  pack_with(3, 2);
  CHECK(copy_of(PackedReader(packed).layer("h.0.fc").weight.values.bytes) ==
        from_floats(Floats{0.1F, 0, 1, 3}, DType::fp16));
  const Checkpoint result(packed);
  CHECK(result.find("h.0.fc.bias")->type == "F16");
  CHECK(result.find("norm.weight")->type == "F32");
  CHECK_THAT(file_contents(packed / "config.json"), contains(R"("torch_dtype": "float16")"));
}

TEST_CASE_METHOD(Files, "a failure leaves the old output and nothing else, and no output replaces an input") {
  Floats values = to_floats(weight_tensor("w", 600, 1000).bytes, DType::bf16);
  std::fill_n(&values[599 * 1000 + 12], 4, 1);
  const fs::path file = source / "model.safetensors";
  put_checkpoint(file, {float_tensor("fc.weight", {600, 1000}, values)});
  put_file(packed, "old");
  for (const fs::path& place : {source, folder.path()}) put_file(place / "config.json", "{}");
  fs::create_symlink(file, folder / "link");
  const Names before = files_below(folder.path());

  const Pattern pattern{2, 4};
  CHECK_THROWS_WITH(pack_model({{.path = file, .pattern = pattern}, packed}),
                    contains("fc.weight is not 2:4: row 599, columns 12 to 15"));
  CHECK_THROWS(pack_model({{.path = source, .pattern = pattern}, unpacked}));
  CHECK_THROWS_WITH(pack_model({{file}, file}), contains("is an input"));
  CHECK_THROWS_WITH(pack_model({{folder / "link"}, file}), contains("is an input"));
  CHECK_THROWS_WITH(pack_model({{file}, source}), contains("name a file"));
  CHECK_THROWS_WITH(pack_model({{file}, unpacked / ""}), contains("names a folder"));
  CHECK_THROWS_WITH(pack_model({{file}, source / "config.json"}), contains("is an input"));
  CHECK_THROWS_WITH(pack_model({{file}, folder / "model.safetensors"}), contains("at random"));
  CHECK_THROWS_WITH(pack_model({{source}, source}), contains("not an empty folder"));
  CHECK_THROWS_WITH(pack_model({{source}, packed}), contains("not an empty folder"));
  CHECK_THROWS_WITH(unpack_model(file, unpacked), contains("not a packed model"));
  CHECK(files_below(folder.path()) == before);
  CHECK(file_contents(packed) == "old");

  pack_model({{file}, packed});
  CHECK_THROWS_WITH(pack_model({{packed}, unpacked}), contains("packed already"));
  CHECK_THROWS_WITH(unpack_model(packed, packed), contains("is an input"));
}

TEST_CASE_METHOD(Files, "an empty folder is filled whole or not at all, and stays the folder that it was") {
  put_checkpoint(source / "model.safetensors", {weight_tensor("a.weight", 8, 8)});
  fs::permissions(source, fs::perms::owner_all);
  fs::create_directories(packed / "lost+found");
  fs::permissions(packed, static_cast<fs::perms>(0751));
  const Names before = files_below(folder.path());
  CHECK_THROWS(pack_model({{source}, packed}, [](std::string_view stage, int64_t, int64_t) {
    if (stage == "Packing") fail("stopped");
  }));
  CHECK(files_below(folder.path()) == before);
  CHECK_THROWS_WITH(pack_model({{source}, packed}, [&](auto...) { put_file(packed / "theirs", ""); }),
                    contains("not an empty folder"));
  fs::remove(packed / "theirs");

  pack_model({{source}, packed});
  CHECK(PackedReader(packed).layer_names().size() == 1);
  CHECK(std::distance(fs::directory_iterator(packed), {}) == 2);
  CHECK(fs::status(packed).permissions() == static_cast<fs::perms>(0751));
  // The source's folder kept others out, and this one does not.
  CHECK(fs::status(packed / "nmgen-model.safetensors").permissions() == static_cast<fs::perms>(0600));
}

TEST_CASE_METHOD(Files, "each stage reports its progress up to the whole, and one that is stopped leaves nothing") {
  put_checkpoint(source, {weight_tensor("a.weight", 8, 8), weight_tensor("b.weight", 8, 8)});
  std::string reports;
  const Progress record = [&](std::string_view stage, int64_t done, int64_t total) {
    reports += fmt::format("{} {}/{}; ", stage, done, total);
  };
  pack_model({{source}, packed}, record);
  CHECK(std::exchange(reports, "") == "Finding patterns 1/2; Finding patterns 2/2; Packing 1/2; Packing 2/2; ");

  CHECK_THROWS(unpack_model(packed, unpacked, [](std::string_view, int64_t, int64_t) { throw Error("stop"); }));
  CHECK(files_below(folder.path()) == Names{"packed", "source"});
  unpack_model(packed, unpacked, record);
  CHECK(reports == "Unpacking 2/4; Unpacking 4/4; ");
}

TEST_CASE_METHOD(Files, "a file written from the format's description is read, and a newer or damaged one is refused") {
  const auto read = [&](const std::string& fields, int positions = 0x8d, const std::string& version = "1") {
    put_checkpoint(packed,
                   {float_tensor("fc.weight.values", {1, 4}, {1, 2, 3, 0}),
                    {{"fc.weight.positions", "U8", {1, 1}}, {static_cast<std::byte>(positions)}}},
                   {{"nmgen.version", version},
                    {"nmgen.source_metadata", "{}"},
                    {"nmgen.layers", R"({"fc.weight": {"dtype": "fp32", "pattern": "2:4", )" + fields + "}}"}});
    return to_floats(matrix("fc"), DType::fp32);
  };
  const std::string sizes = R"("n": 1, "k": 6)";
  CHECK(read(sizes) == Floats{0, 1, 0, 2, 3, 0});
  CHECK_THROWS_WITH(read(sizes, 0x8d, "2"), contains("version 2") && contains("upgrade"));
  CHECK_THROWS_WITH(read(sizes + R"(, "rank": 16)"), contains("layer fc has the field 'rank'"));
  CHECK_THROWS_WITH(read(R"("n": 2, "k": 6)"), contains("fc.weight.values is F32 [1, 4], not F32 [2, 4]"));
  CHECK_THROWS_WITH(read(R"("n": 1, "k": 1e30)"), contains("'k'"));
  CHECK_THROWS_WITH(read(sizes, 0xfd), contains("layer fc is damaged"));
  CHECK_THROWS_WITH(unpack_model(packed, unpacked), contains("layer fc is damaged"));
}

TEST_CASE_METHOD(Files, "no change to one byte of a packed file gives another model") {
  put_checkpoint(source, {weight_tensor("h.0.fc.weight", 2, 8), float_tensor("h.0.fc.bias", {2}, {1, 2}),
                          float_tensor("h.1.fc.bias", {2}, {3, 4}), weight_tensor("embed.weight", 2, 4, "dense")});
  pack_model({{source}, packed});
  const std::string sound = file_contents(packed);
  const auto layer = [&] {
    const PackedLayer found = PackedReader(packed).layer("h.0.fc");
    return std::pair(unpack_weight(found.weight), copy_of(found.bias.bytes));
  };
  const auto whole = [&] {
    unpack_model(packed, unpacked);
    return file_contents(unpacked);
  };
  const auto is_same_or_refused = [](const auto& read, const auto& expected) {
    try {
      return read() == expected;
    } catch (const Error&) {
      return true;
    }
  };
  const auto expected = layer();
  for (size_t place = 0; place < sound.size(); ++place) {
    INFO(place);
    std::string damaged = sound;
    damaged[place] ^= 1;
    put_file(packed, damaged);
    REQUIRE(is_same_or_refused(layer, expected));
    REQUIRE(is_same_or_refused(whole, file_contents(source)));
  }
  CHECK_THROWS_WITH(whole(), contains("packed is damaged: tensor h.0.fc.weight.positions does not match its checksum"));
}

TEST_CASE_METHOD(Files, "pruning's loss is that of the source's values, whatever is done to them afterwards") {
  Floats values;
  for (int group = 0; group < 600 * 256; ++group) values.insert(values.end(), {-0.0F, 4, -1, 8});
  put_checkpoint(source, {float_tensor("fc.weight", {600, 1024}, values), weight_tensor("fits.weight", 8, 64)});
  const std::string quant = GENERATE("none", "w4a16", "w8a16-int8,tensor");
  const PackReport report = pack_model({{.path = source, .dtype = DType::fp16, .quant = quant}, packed, {{{2, 4}}}});
  REQUIRE(report.layers.size() == 2);
  CHECK(report.layers[0].pruning->share_removed() == 1.0 / 3);
  CHECK(std::abs(report.layers[0].pruning->relative() - 1.0 / 9) < 1e-12);
  CHECK(report.layers[1].pruning->share_removed() == 0);
  CHECK(report.layers[1].pruning->relative() == 0);
}
