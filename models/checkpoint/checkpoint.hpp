#pragma once

#include "formats/safetensors/file.hpp"

namespace nmgen {

constexpr int64_t max_model_tensors = 1'000'000;

/// In a packed folder the weight files' names start with this, so that `from_pretrained` finds none.
constexpr std::string_view packed_file_prefix = "nmgen-";

/// PEFT's weights, which are never the model's own.
constexpr std::string_view adapter_file_stem = "adapter_model";

/// The tensors of a safetensors file, or of a model's folder, sharded or not, packed or not.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path);
  Checkpoint(Checkpoint&&) = default;  ///< Pointers to its shards and tensors stay valid.

  const std::filesystem::path& path() const { return path_; }
  bool is_folder() const { return is_folder_; }

  /// The one that holds the weights.
  std::filesystem::path folder() const { return shards_.front().path.parent_path(); }

  /// The list of shards and the `config.json`. Each is empty where there is none.
  const std::filesystem::path& index_path() const { return index_path_; }
  const std::filesystem::path& config_path() const { return config_path_; }

  /// At least one.
  const std::vector<SafetensorsFile>& shards() const { return shards_; }

  const std::map<std::string, const Tensor*>& tensors() const { return tensors_; }

  /// Null where there is none.
  const Tensor* find(const std::string& name) const;

  /// Every file that says what the tensors are.
  std::vector<std::filesystem::path> files() const;

 private:
  void read_shard(const std::filesystem::path& path);
  void read_indexed_shards();

  std::filesystem::path path_;
  bool is_folder_ = false;
  std::filesystem::path index_path_;
  std::filesystem::path config_path_;
  std::vector<SafetensorsFile> shards_;
  std::map<std::string, const Tensor*> tensors_;
};

/// The tensor's name without `.weight`.
std::string layer_name_of(std::string_view tensor);

}  // namespace nmgen
