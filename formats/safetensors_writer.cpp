#include "formats/safetensors_writer.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "formats/errors.hpp"
#include "formats/json.hpp"
#include "formats/limits.hpp"
#include "formats/parallel.hpp"
#include "formats/safetensors_reader.hpp"

namespace nmgen {
namespace {

std::string metadata_entry(const Metadata& metadata) { return R"("__metadata__":)" + Json(metadata).dump(); }

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorInfo> tensors,
                                     const Metadata& metadata)
    : file_(path) {
  // Order and spelling follow the safetensors library, so that a file of its making comes back with the same bytes.
  std::ranges::sort(tensors, stored_before);
  std::vector<std::string> entries;
  if (!metadata.empty()) metadata_bytes_ = entries.emplace_back(metadata_entry(metadata)).size();
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    const Extent extent{offset, offset + tensor.size_in_bytes()};
    if (!extents_.emplace(tensor.name, extent).second) fail("the output would have two tensors named {}", tensor.name);
    entries.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  Json(tensor.name).dump(), tensor.type, fmt::join(tensor.shape, ","), extent.begin,
                                  extent.end));
    offset = extent.end;
  }
  std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  const int64_t length = round_up(std::ssize(header), 8);
  if (length > max_json_bytes || std::ssize(tensors) > max_file_tensors) {
    fail("{} tensors are too many for one file; save the model in shards", tensors.size());
  }
  header.resize(length, ' ');
  file_.write(0, std::as_bytes(std::span(&length, 1)));
  file_.write(8, std::as_bytes(std::span(header)));
  data_start_ = 8 + length;
}

void SafetensorsWriter::replace_metadata(const Metadata& metadata) const {
  const std::string entry = metadata_entry(metadata);
  if (entry.size() != metadata_bytes_) fail("the new metadata of {} does not fit its header", path().string());
  file_.write(8 + 1, std::as_bytes(std::span(entry)));  // After the length and the brace.
}

void SafetensorsWriter::write(const std::string& name, int64_t offset, std::span<const std::byte> bytes) const {
  const Extent& extent = extents_.at(name);
  if (offset + std::ssize(bytes) > extent.end - extent.begin) fail("a write passes the end of tensor {}", name);
  file_.write(data_start_ + extent.begin + offset, bytes);
}

void SafetensorsWriter::copy(const Tensor& tensor) const {
  constexpr int64_t piece_bytes = 4 << 20;
  parallel_runs(std::ssize(tensor.bytes), piece_bytes, [&](int64_t begin, int64_t end) {
    const auto piece = tensor.bytes.subspan(begin, end - begin);
    write(tensor.name, begin, piece);
    tensor.file->release(piece);
  });
}

}  // namespace nmgen
