// Reading safetensors files and folders of them.
#include "models/checkpoint/checkpoint.hpp"

#include <fmt/core.h>

#include "tests/support/catch.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace nmgen;
namespace fs = std::filesystem;

namespace {

/// A safetensors file, byte by byte.
std::string raw_file(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

std::string entry(std::string_view name, std::string_view type, std::string_view shape, int64_t begin, int64_t end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, type, shape, begin, end);
}

}  // namespace

TEST_CASE("tensors may be unaligned, out of order, empty, 0-d, behind a link, and past 4 GB") {
  const TemporaryFolder folder;
  const int64_t far = (int64_t{1} << 32) + 1;
  const std::string header = "{" + entry("a", "BF16", "", far, far + 2) + "," + entry("b", "F32", "0,7", 0, 0) + "," +
                             entry("c", "U8", std::to_string(far), 0, far) + "}";
  put_file(folder / "blob", raw_file(header, ""));
  fs::resize_file(folder / "blob", 8 + header.size() + far);  // A hole, which takes no disk.
  std::ofstream(folder / "blob", std::ios::app) << "\x80\x3f";
  fs::create_symlink("blob", folder / "model.safetensors");

  const Checkpoint checkpoint(folder.path());
  CHECK(to_floats(checkpoint.find("a")->bytes, DType::bf16) == std::vector{1.0F});
  CHECK(checkpoint.find("b")->bytes.empty());
  CHECK(std::ssize(checkpoint.find("c")->bytes) == far);
}

TEST_CASE("a damaged or foreign file is refused with its name and the cause") {
  const TemporaryFolder folder;
  const auto with_entry = [](const std::string& entries) { return raw_file("{" + entries + "}", "12345678"); };
  const std::string good = with_entry(entry("w", "F32", "2", 0, 8));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "cut off"},
      {good.substr(0, 20), "cut off inside its header"},
      {good.substr(0, good.size() - 3), "tensor w ends 3 bytes past"},
      {good + "x", "belong to no tensor"},
      {std::string(8, '\xff') + "{}", "header claims"},
      {raw_file("{\"w\":", ""), "not valid JSON"},
      {with_entry(R"("w":3)"), "'dtype' is missing"},
      {with_entry(R"("__metadata__":{"a":1})"), "must be text"},
      {with_entry(entry("w", "F33", "2", 0, 8)), "unknown type 'F33'"},
      {with_entry(entry("w", "F32", "3", 0, 8)), "data_offsets disagree"},
      {with_entry(entry("w", "F32", "-2", 0, 8)), "list of sizes"},
      {with_entry(entry("w", "F32", "4294967296,4294967296", 0, 0)), "impossibly large"},
      {with_entry(entry("v", "F32", "2", 0, 8) + "," + entry("w", "F32", "1", 4, 8)), "overlaps"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"PK\3\4 and so on", "weights_only=True"},
      {"<html>Not found</html>", "not a safetensors file"},
  };
  for (const auto& [contents, cause] : cases) {
    put_file(folder / "bad.safetensors", contents);
    CHECK_THROWS_WITH(Checkpoint(folder / "bad.safetensors"), contains("bad.safetensors") && contains(cause));
  }
  CHECK_THROWS_WITH(Checkpoint(folder / "absent"), contains("absent: No such file"));
}

TEST_CASE("a folder needs safetensors, and an index that stays inside it and tells the truth") {
  const TemporaryFolder folder;
  CHECK_THROWS_WITH(Checkpoint(folder.path()), contains("no .safetensors file"));
  put_file(folder / "pytorch_model.bin", "");
  CHECK_THROWS_WITH(Checkpoint(folder.path()), contains("pytorch_model.bin is a PyTorch pickle"));
  put_checkpoint(folder / "1.safetensors", {weight_tensor("a", 4, 4)});
  put_checkpoint(folder / "2.safetensors", {weight_tensor("a", 4, 4)});
  CHECK_THROWS_WITH(Checkpoint(folder.path()), contains("no model.safetensors.index.json"));
  const auto open_with = [&](const std::string& shards) {
    put_file(folder / "model.safetensors.index.json", R"({"weight_map": {)" + shards + "}}");
    return Checkpoint(folder.path()).tensors().size();
  };
  CHECK(open_with(R"("a": "1.safetensors")") == 1);
  CHECK_THROWS_WITH(open_with(R"("a": "../1.safetensors")"), contains("in the same folder"));
  CHECK_THROWS_WITH(open_with(R"("a": "3.safetensors")"), contains("3.safetensors: No such file"));
  CHECK_THROWS_WITH(open_with(R"("b": "1.safetensors")"), contains("lacks it"));
  CHECK_THROWS_WITH(open_with(R"("a": "1.safetensors", "b": "2.safetensors")"), contains("another shard"));
}

TEST_CASE("a folder's weights are those that transformers would read, and never a part of them") {
  const TemporaryFolder folder;
  const auto add = [&](const std::string& name) { put_checkpoint(folder / name, {weight_tensor(name, 4, 4)}); };
  const auto chosen = [&] { return Checkpoint(folder.path()).tensors().begin()->first; };
  add("adapter_model.safetensors");
  CHECK_THROWS_WITH(chosen(), contains("only adapter_model"));
  add("model-00001-of-00002.safetensors");
  CHECK_THROWS_WITH(chosen(), contains("only model-00001-of-00002.safetensors, without the other shards"));
  fs::rename(folder / "model-00001-of-00002.safetensors", folder / "model-00001-of-00001.safetensors");
  add("._model-00001-of-00001.safetensors");
  CHECK_NOTHROW(chosen());

  add("model.safetensors");
  put_file(folder / "config.json", R"({"transformers_weights": "tuned.safetensors"})");
  CHECK_THROWS_WITH(chosen(), contains("lacks tuned.safetensors"));
  add("tuned.safetensors");
  CHECK(chosen() == "tuned.safetensors");
}
