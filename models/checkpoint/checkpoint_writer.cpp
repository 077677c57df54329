#include "models/checkpoint/checkpoint_writer.hpp"

#include "models/checkpoint/config.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"

namespace nmgen {

namespace fs = std::filesystem;

CheckpointWriter::CheckpointWriter(const Checkpoint& source, const fs::path& destination, Form form)
    : source_(source),
      form_(form),
      companions_(companion_files(source)),
      output_(destination, source.is_folder() ? StagedOutput::Kind::folder : StagedOutput::Kind::file, source.files()),
      summary_{.files_left_out = companions_.left_out} {
  std::error_code ignored;
  if (form.is_packed && !source.is_folder() && destination.filename() == "model.safetensors" &&
      fs::exists(destination.parent_path() / "config.json", ignored)) {
    fail(
        "transformers would take {} for ordinary weights, and fill the packed layers at random; name it "
        "{}model.safetensors",
        destination.string(), packed_file_prefix);
  }
}

std::string CheckpointWriter::renamed(const fs::path& weight_file) const {
  std::string name = weight_file.filename();
  const fs::path& config = source_.config_path();
  if (form_.decodes && !config.empty() && !config_model_type(config).empty() && config_weights_name(config).empty()) {
    // transformers would not find AutoGPTQ's `gptq_model-4bit-128g.safetensors`.
    if (source_.index_path().empty()) name = "model.safetensors";
    if (weight_file == source_.index_path()) name = "model.safetensors.index.json";
  }
  if (form_.is_packed) return std::string(packed_file_prefix) + name;
  if (name.starts_with(packed_file_prefix)) name.erase(0, packed_file_prefix.size());
  return name;
}

fs::path CheckpointWriter::place_for(const fs::path& file) const {
  if (!source_.is_folder()) return output_.path();
  fs::path path = output_.path() / file;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) fail("cannot write {}: {}", path.string(), error.message());
  return path;
}

void CheckpointWriter::write_shard(const SafetensorsFile& shard, const Metadata& metadata,
                                   std::span<const OutputPiece> pieces, StepCounter& counter) {
  std::vector<TensorInfo> tensors;
  for (const OutputPiece& piece : pieces) tensors.insert(tensors.end(), piece.tensors.begin(), piece.tensors.end());
  const std::string name = renamed(shard.path);
  for (const Tensor& tensor : shard.tensors) summary_.input_bytes += std::ssize(tensor.bytes);
  for (const TensorInfo& tensor : tensors) {
    if (!shard_of_tensor_.emplace(tensor.name, name).second) {
      fail("the output would have two tensors named {}; rename the one in {}", tensor.name, source_.path().string());
    }
    summary_.output_bytes += tensor.size_in_bytes();
  }

  const SafetensorsWriter writer(place_for(name), tensors,
                                 form_.is_packed ? with_blank_checksums(metadata, tensors) : metadata);
  for (const OutputPiece& piece : pieces) {
    piece.write(writer);
    counter.advance(piece.steps);
  }
  if (form_.is_packed) fill_checksums(writer);
  writer.finish();
}

void CheckpointWriter::write_index() const {
  Json index = read_json_object(source_.index_path());
  index["weight_map"] = shard_of_tensor_;
  if (!index["metadata"].is_object()) index["metadata"] = Json::object();
  index["metadata"]["total_size"] = summary_.output_bytes;
  write_json(place_for(renamed(source_.index_path())), index);
}

void CheckpointWriter::restrict_modes() const {
  for (const SafetensorsFile& shard : source_.shards()) {
    const fs::path copy = place_for(renamed(shard.path));
    for (const SafetensorsFile& other : source_.shards()) {
      // A decoded weight may have parts in any shard.
      if (form_.decodes || &other == &shard) restrict_like(copy, other.path);
    }
  }
  if (!source_.is_folder()) return;
  if (!source_.index_path().empty()) restrict_like(place_for(renamed(source_.index_path())), source_.index_path());
  for (const fs::path& file : companions_.kept) {
    for (fs::path path = file; !path.empty(); path = path.parent_path()) {
      restrict_like(output_.path() / path, source_.path() / path);
    }
  }
  restrict_like(output_.path(), source_.path());
}

WriteSummary CheckpointWriter::commit(std::optional<DType> dtype) try {
  if (!source_.index_path().empty()) write_index();
  for (const fs::path& file : companions_.kept) {
    if (file == "config.json") {
      const fs::path& weights = source_.index_path().empty() ? source_.shards().front().path : source_.index_path();
      copy_config(source_.path() / file, place_for(file), dtype,
                  form_.is_packed ? std::optional(renamed(weights)) : std::nullopt);
    } else {
      fs::copy_file(source_.path() / file, place_for(file));
    }
  }
  restrict_modes();
  output_.commit();
  return summary_;
} catch (const fs::filesystem_error& error) {
  fail_on(error);
}

}  // namespace nmgen
