#include "formats/checksums.hpp"

#include <algorithm>
#include <memory>

#include <xxhash.h>

#include "formats/errors.hpp"
#include "formats/json.hpp"
#include "formats/packed_format.hpp"
#include "formats/parallel.hpp"

namespace nmgen {
namespace {

namespace fs = std::filesystem;

constexpr const char* checksums_key = "nmgen.checksums";

/// No tensor can have this name.
constexpr const char* metadata_entry = "__metadata__";

std::string hex(uint64_t hash) { return fmt::format("{:016x}", hash); }

std::string checksum_of(const Metadata& metadata) {
  const std::string text = metadata.at(packed_layers_key) + metadata.at(packed_source_key);
  return hex(XXH3_64bits(text.data(), text.size()));
}

std::string checksum_of(const Tensor& tensor) {
  constexpr size_t piece_bytes = 4 << 20;  // So that an embedding is never whole in memory.
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  if (XXH3_64bits_reset(state.get()) != XXH_OK) throw std::bad_alloc();
  const std::string description = tensor.describe();
  XXH3_64bits_update(state.get(), description.data(), description.size());
  for (std::span rest = tensor.bytes; !rest.empty();) {
    const std::span piece = rest.first(std::min(rest.size(), piece_bytes));
    XXH3_64bits_update(state.get(), piece.data(), piece.size());
    tensor.file->release(piece);
    rest = rest.subspan(piece.size());
  }
  return hex(XXH3_64bits_digest(state.get()));
}

[[noreturn]] void fail_on_damage(const SafetensorsFile& shard, std::string_view damage) {
  fail("{} is damaged: {}; download or copy it again, or pack the model again", shard.path.string(), damage);
}

}  // namespace

Metadata with_blank_checksums(Metadata metadata, std::span<const TensorInfo> tensors) {
  Json checksums = {{metadata_entry, hex(0)}};
  for (const TensorInfo& tensor : tensors) checksums[tensor.name] = hex(0);
  metadata[checksums_key] = checksums.dump();
  return metadata;
}

void fill_checksums(const SafetensorsWriter& writer) {
  // Tensors are written in pieces and in any order, so they are read back, from the page cache.
  SafetensorsFile file = read_safetensors(writer.path());
  std::vector<std::string> found(file.tensors.size());
  parallel_for(std::ssize(found), [&](int64_t i) { found[i] = checksum_of(file.tensors[i]); });
  Json checksums = {{metadata_entry, checksum_of(file.metadata)}};
  for (size_t i = 0; i < found.size(); ++i) checksums[file.tensors[i].name] = found[i];
  file.metadata[checksums_key] = checksums.dump();
  writer.replace_metadata(file.metadata);
}

void add_checksums(const fs::path& path) try {
  const SafetensorsFile file = read_safetensors(path);
  if (!is_packed(file) || file.metadata.contains(checksums_key)) return;
  read_packed_header(file);
  const fs::perms mode = fs::status(path).permissions();
  fs::remove(path);  // Its mapping stays.
  const std::vector<TensorInfo> tensors(file.tensors.begin(), file.tensors.end());
  const SafetensorsWriter writer(path, tensors, with_blank_checksums(file.metadata, tensors));
  for (const Tensor& tensor : file.tensors) writer.copy(tensor);
  fill_checksums(writer);
  writer.finish();
  fs::permissions(path, mode);
} catch (const fs::filesystem_error& error) {
  fail_on(error);
}

Checksums::Checksums(const Checkpoint& checkpoint) {
  for (const SafetensorsFile& shard : checkpoint.shards()) {
    if (!shard.metadata.contains(checksums_key)) continue;
    read_packed_header(shard);  // A newer file is refused for its version, and not as damaged.
    const std::string source = fmt::format("{}: {}", shard.path.string(), checksums_key);
    auto listed = text_map(parse_json_object(shard.metadata.at(checksums_key), source), source);
    if (listed[metadata_entry] != checksum_of(shard.metadata)) {
      fail_on_damage(shard, "its list of layers does not match its checksum");
    }
    listed.erase(metadata_entry);
    for (const Tensor& tensor : shard.tensors) {
      const auto entry = listed.extract(tensor.name);
      if (entry.empty()) fail_on_damage(shard, fmt::format("tensor {} has no checksum", tensor.name));
      entries_[&tensor] = {&shard, entry.mapped()};
    }
    if (!listed.empty()) fail_on_damage(shard, fmt::format("it lacks the tensor {}", listed.begin()->first));
  }
}

void Checksums::verify(const Tensor& tensor) const {
  const auto found = entries_.find(&tensor);
  if (found == entries_.end() || found->second.checksum == checksum_of(tensor)) return;
  fail_on_damage(*found->second.shard, fmt::format("tensor {} does not match its checksum", tensor.name));
}

void Checksums::verify(const SafetensorsFile& shard) const {
  parallel_for(std::ssize(shard.tensors), [&](int64_t i) { verify(shard.tensors[i]); });
}

}  // namespace nmgen
