#include "models/checkpoint/checkpoint.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include <unistd.h>

#include "models/checkpoint/config.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"

namespace nmgen {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view index_suffix = ".safetensors.index.json";

/// How many shards a name such as `model-00001-of-00004.safetensors` speaks of.
int64_t shard_count_in(std::string_view name) {
  constexpr std::string_view infix = "-of-";
  int64_t count = 1;
  if (const size_t place = name.rfind(infix); place != std::string_view::npos) {
    std::from_chars(name.data() + place + infix.size(), name.data() + name.size(), count);
  }
  return count;
}

/// The one file, or the index of shards, that holds a folder's weights. transformers' own names come first.
fs::path find_weights(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  std::erase_if(names, [](const fs::path& name) { return name.native().starts_with('.'); });
  const bool has_adapter =
      std::erase_if(names, [](const fs::path& name) { return name.stem() == adapter_file_stem; }) > 0;
  if (const std::string named = names.contains("config.json") ? config_weights_name(folder / "config.json") : "";
      !named.empty()) {
    for (const std::string& name : {named, std::string(packed_file_prefix) + named}) {
      if (names.contains(name)) return folder / name;
    }
    if (std::ranges::none_of(names, [](const std::string& name) { return name.starts_with(packed_file_prefix); })) {
      fail("{} lacks {}, which its config names as 'transformers_weights'", folder.string(), named);
    }
  }
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (names.contains(usual)) return folder / usual;
  }
  for (const std::string_view suffix : {index_suffix, std::string_view(".safetensors")}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const std::string& name) { return name.ends_with(suffix); });
    if (found.size() == 1 && shard_count_in(found[0]) > 1) {
      fail("{} has only {}, without the other shards and model{}; download the model again", folder.string(), found[0],
           index_suffix);
    }
    if (found.size() == 1) return folder / found[0];
    if (found.size() > 1) {
      fail("{} has both {} and {}, and no model{} to say which belong to the model; restore it, or name one file",
           folder.string(), found[0], found[1], index_suffix);
    }
  }
  if (const auto pickle = std::ranges::find_if(names, is_pickle_name); pickle != names.end()) {
    refuse_pickle(folder / *pickle);
  }
  if (has_adapter)
    fail("{} has only {}; name the folder of the model that it adapts", folder.string(), adapter_file_stem);
  fail("{} has no .safetensors file{}", folder.string(),
       names.contains("config.json") ? "; for the layers' shapes alone, name its config.json" : "");
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) try : path_(path), is_folder_(fs::is_directory(path)) {
  const fs::path weights = is_folder_ ? find_weights(path) : path;
  if (is_folder_ && weights.string().ends_with(index_suffix)) {
    index_path_ = weights;
    read_indexed_shards();
  } else {
    read_shard(weights);
  }
  // A config describes the files that transformers saved with it, and not just any file that lies nearby.
  const std::string name = weights.filename();
  const fs::path config = weights.parent_path() / "config.json";
  if ((is_folder_ || name == "model.safetensors" || name.starts_with("model-0")) && fs::exists(config)) {
    config_path_ = config;
  }
} catch (const fs::filesystem_error& error) {
  fail_on(error);
}

void Checkpoint::read_shard(const fs::path& path) {
  shards_.push_back(read_safetensors(path));
  for (const Tensor& tensor : shards_.back().tensors) {
    if (!tensors_.emplace(tensor.name, &tensor).second) {
      fail("{}: tensor {} is in another shard as well", path.string(), tensor.name);
    }
  }
  if (std::ssize(tensors_) > max_model_tensors) {
    fail("{} has more than the limit of {} tensors", path_.string(), max_model_tensors);
  }
}

void Checkpoint::read_indexed_shards() {
  const std::string source = index_path_.string();
  const MappedFile index(index_path_);
  if (measure_json(index.text(), source).values > max_model_tensors) {
    fail("{} has more than the limit of {} entries", source, max_model_tensors);
  }
  const auto shard_of =
      text_map(field(parse_json_object(index.text(), source), "weight_map"), source + ": 'weight_map'");
  if (shard_of.empty()) fail("{} lists no tensors", source);
  std::set<std::string> shard_names;
  for (const auto& [tensor, shard] : shard_of) {
    if (shard.find('/') != std::string::npos) {
      fail("{} puts {} in '{}', but a shard must be a file in the same folder", source, tensor, shard);
    }
    shard_names.insert(shard);
  }
  shards_.reserve(shard_names.size());  // `tensors_` points into them.
  for (const std::string& shard : shard_names) read_shard(path_ / shard);
  for (const auto& [tensor, shard] : shard_of) {
    if (find(tensor) == nullptr) fail("{} puts {} in {}, which lacks it; download it again", source, tensor, shard);
  }
}

const Tensor* Checkpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : found->second;
}

std::vector<fs::path> Checkpoint::files() const {
  std::vector<fs::path> paths = {index_path_, folder() / "config.json"};
  for (const char* name : quant_config_files) paths.push_back(folder() / name);
  std::erase_if(paths, [](const fs::path& path) { return access(path.c_str(), F_OK) != 0; });
  for (const SafetensorsFile& shard : shards_) paths.push_back(shard.path);
  return paths;
}

std::string layer_name_of(std::string_view tensor) {
  constexpr std::string_view suffix = ".weight";
  if (tensor.ends_with(suffix)) tensor.remove_suffix(suffix.size());
  return std::string(tensor);
}

}  // namespace nmgen
