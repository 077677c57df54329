// What a copy of a model's folder takes along, and who may read it.
#include <set>

#include <sys/stat.h>

#include "models/pack/pack_model.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace nmgen;
namespace fs = std::filesystem;

namespace {

using Names = std::set<std::string>;

struct ModelFolder {
  ModelFolder() {
    put_checkpoint(source / "model.safetensors", {weight_tensor("h.0.fc.weight", 8, 8)});
    put_file(source / "config.json", R"({"model_type": "own", "auto_map": {"AutoModel": "network.Own"}})");
  }

  void put(const Names& names) const {
    for (const std::string& name : names) put_file(source / name, "{}");
  }

  Names left_out() const {
    Names names;
    for (const LeftOutFile& file : companion_files(Checkpoint(source)).left_out) names.insert(file.path);
    return names;
  }

  TemporaryFolder folder;
  fs::path repository = folder / "models--someone--own";
  fs::path source = repository / "snapshots" / "main";
};

int mode_of(const fs::path& path) { return static_cast<int>(fs::status(path).permissions()); }

}  // namespace

TEST_CASE_METHOD(ModelFolder, "a model's own files go, and those that they name, but nothing else") {
  put({"tokenizer.json",
       "spiece.model",
       "merges.txt",
       "preprocessor_config.json",
       "chat_template.jinja",
       "additional_chat_templates/tools.jinja",
       "LICENSE",
       "LICENSE-APACHE-2.0",
       "USE_POLICY.md",
       "modeling_other.py",
       "adapter_config.json",
       "adapter_model.safetensors",
       "1_Pooling/config.json",
       "2_Dense/pytorch_model.bin",
       "query/config.json",
       "query/model.safetensors",
       "codec/model.safetensors",
       "layers.py",
       "ops/__init__.py",
       "ops/scan.py",
       "glyphs.json",
       "figures/loss.png"});
  put_file(source / "modules.json", R"([{"path": "query"}])");
  put_file(source / "codec/config.json", R"({"model_type": "encodec"})");
  put_file(source / "network.py",
           "from . import layers\nfrom .ops.scan import scan\nopen('glyphs.json', 'api_key.txt')");
  put_file(source / "README.md", "![](figures/loss.png) Run train.py with notes.txt and a token.");
  CHECK(left_out().empty());

  Names others = {".env",
                  "token",
                  "notes.txt",
                  "api_key.txt",
                  "train.py",
                  "credentials.json",
                  "id_rsa",
                  "license.key",
                  "figures/me.png",
                  "2_Dense/.netrc",
                  "2_Dense/optimizer.pt",
                  "training_args.bin",
                  "tuning.db"};
  put(others);
  put({"wandb/config.json", "checkpoint-5/adapter_config.json", ".git/config"});
  pack_model({{source}, source / "packed"});
  unpack_model(source / "packed", source / "plain");
  others.insert({"wandb", "checkpoint-5", ".git", "packed", "plain"});
  CHECK(left_out() == others);
  CHECK(fs::exists(source / "plain/adapter_model.safetensors"));
}

TEST_CASE_METHOD(ModelFolder, "a file that the config names goes only if the model's code looks that setting up") {
  put({"data/patients.csv", "results.json", "tables/glyphs.npy"});
  put_file(source / "config.json", R"({"model_type": "own", "auto_map": {"AutoModel": "network.Own"},
    "train_file": "data/patients.csv", "logs": ["results.json"], "glyph_file": "tables/glyphs.npy"})");
  put_file(source / "network.py", "glyphs = load(self.config.glyph_file)");
  CHECK(left_out() == Names{"data", "results.json"});
}

TEST_CASE_METHOD(ModelFolder, "a link is followed within the folder, or to the blobs of the Hub's cache") {
  const auto link = [&](const std::string& name, const fs::path& target) {
    put_file(target, "{}");
    fs::remove(source / name);
    fs::create_symlink(target, source / name);
  };
  link("tokenizer.json", repository / "blobs" / "1");
  link("tokenizer.model", folder / "blobs" / "ab" / std::string(64, 'a'));
  link("LICENSE", source / "LICENSE.txt");
  link("vocab.txt", folder / "private");
  link("merges.txt", folder / "blobs" / "1");
  link("vocab.json", folder / "models--someone--other" / "blobs" / "1");
  link("README.md", source / ".env");
  fs::create_directory_symlink(folder.path(), source / "2_Dense");
  CHECK(left_out() == Names{".env", "2_Dense", "README.md", "merges.txt", "vocab.json", "vocab.txt"});

  const std::string needed = GENERATE("config.json", "adapter_model.safetensors");
  link(needed, folder / "private");
  CHECK_THROWS_WITH(left_out(), contains(needed + ", which is a link out"));
}

TEST_CASE_METHOD(ModelFolder, "a copy keeps its source's modes, and nothing in it is more readable") {
  put({"modeling_own.py", "2_Dense/config.json"});
  const std::map<std::string, int> modes = {
      {"model.safetensors", 0600}, {"config.json", 0640}, {"modeling_own.py", 0755}, {"2_Dense", 0700}, {".", 0750}};
  for (const auto& [name, mode] : modes) fs::permissions(source / name, static_cast<fs::perms>(mode));
  const mode_t mask = umask(022);
  pack_model({{.path = source, .dtype = DType::fp16}, folder / "packed"});
  unpack_model(folder / "packed", folder / "plain");
  pack_model({{source / "model.safetensors"}, folder / "file"});
  umask(mask);
  for (const auto& [name, mode] : modes) CHECK(mode_of(folder / "plain" / name) == mode);
  CHECK(mode_of(folder / "file") == 0600);
}
