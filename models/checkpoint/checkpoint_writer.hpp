#pragma once

#include "models/checkpoint/companion_files.hpp"
#include "support/parallel.hpp"

namespace nmgen {

/// What was written, and from what.
struct WriteSummary {
  int64_t input_bytes = 0;  ///< Of tensors.
  int64_t output_bytes = 0;
  std::vector<LeftOutFile> files_left_out;
};

/// Tensors that are written together.
struct OutputPiece {
  std::vector<TensorInfo> tensors;
  std::function<void(const SafetensorsWriter&)> write;
  int64_t steps = 1;  ///< Of progress.
};

/// Writes a checkpoint in the image of another: a file for a file, and for a folder a folder with the same shards and
/// companion files, none more readable than its source. Nothing appears at the destination before `commit`.
class CheckpointWriter {
 public:
  struct Form {
    bool is_packed = false;
    bool decodes = false;  ///< The source is in another library's form, whose names must not carry over.
  };

  CheckpointWriter(const Checkpoint& source, const std::filesystem::path& destination, Form form);

  /// Writes the counterpart of one of the source's shards, with checksums if it is packed.
  void write_shard(const SafetensorsFile& shard, const Metadata& metadata, std::span<const OutputPiece> pieces,
                   StepCounter& counter);

  /// The config names `dtype`, if one is given.
  WriteSummary commit(std::optional<DType> dtype = {});

 private:
  std::string renamed(const std::filesystem::path& weight_file) const;
  std::filesystem::path place_for(const std::filesystem::path& file) const;
  void write_index() const;
  void restrict_modes() const;

  const Checkpoint& source_;
  Form form_;
  CompanionFiles companions_;  ///< Listed first, as the output may be staged inside the source's folder.
  StagedOutput output_;
  std::map<std::string, std::string> shard_of_tensor_;
  WriteSummary summary_;
};

}  // namespace nmgen
