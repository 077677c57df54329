#include "formats/safetensors/file.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "support/errors.hpp"
#include "support/json.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

constexpr size_t length_bytes = 8;

/// Says what a file is when it does not open with a length and a brace.
[[noreturn]] void refuse_other_format(const std::filesystem::path& path, std::string_view contents) {
  if (contents.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`", path.string());
  }
  if (contents.starts_with("PK\3\4") || is_pickle_name(path)) refuse_pickle(path);
  if (contents.size() <= length_bytes) {
    fail("{} is cut off: it has only {} bytes; download or copy it again", path.string(), contents.size());
  }
  fail("{} is not a safetensors file", path.string());
}

std::string_view header_of(const std::filesystem::path& path, const MappedFile& file) {
  const std::string_view contents = file.text();
  if (contents.size() <= length_bytes || contents[length_bytes] != '{') refuse_other_format(path, contents);
  const auto length = load<uint64_t>(file.bytes().data(), 0);
  if (length > max_json_bytes) {
    fail("{} is damaged: its header claims {} bytes, and the limit is {}", path.string(), length, max_json_bytes);
  }
  if (length > contents.size() - length_bytes) {
    fail("{} is cut off inside its header; download or copy it again", path.string());
  }
  return contents.substr(length_bytes, length);
}

std::vector<int64_t> sizes_field(const Json& entry, const std::string& key, std::string_view tensor) {
  const Json& list = field(entry, key);
  const auto is_size = [](const Json& value) { return value.is_number_unsigned() && value.get<int64_t>() >= 0; };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    fail("tensor {}: '{}' must be a list of sizes", tensor, key);
  }
  if (std::ssize(list) > max_tensor_dimensions) {
    fail("tensor {}: '{}' has {} sizes, and the limit is {}", tensor, key, list.size(), max_tensor_dimensions);
  }
  return list.get<std::vector<int64_t>>();
}

Tensor read_entry(const std::string& name, const Json& entry, std::span<const std::byte> data) {
  Tensor tensor{{name, text_field(entry, "dtype", "tensor " + name), sizes_field(entry, "shape", name)}};
  const int64_t size = tensor.size_in_bytes();
  const std::vector<int64_t> offsets = sizes_field(entry, "data_offsets", name);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size) {
    fail("tensor {} is {}, which takes {} bytes, but its data_offsets disagree", name, tensor.describe(), size);
  }
  if (offsets[1] > std::ssize(data)) {
    fail("the file is cut off: tensor {} ends {} bytes past its end; download or copy it again", name,
         offsets[1] - std::ssize(data));
  }
  tensor.bytes = data.subspan(offsets[0], size);
  return tensor;
}

/// The format demands that each byte of the data belong to exactly one tensor.
void check_coverage(std::span<const Tensor> tensors, std::span<const std::byte> data) {
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes.empty()) continue;
    if (tensor.bytes.data() != data.data()) fail("tensor {} overlaps the one before it, or leaves a gap", tensor.name);
    data = data.subspan(tensor.bytes.size());
  }
  if (!data.empty()) fail("{} bytes at the end belong to no tensor", data.size());
}

std::string metadata_entry(const Metadata& metadata) { return R"("__metadata__":)" + Json(metadata).dump(); }

}  // namespace

SafetensorsFile read_safetensors(const std::filesystem::path& path) {
  const auto mapping = std::make_shared<const MappedFile>(path);
  const std::string_view header_text = header_of(path, *mapping);
  const auto data = mapping->bytes().subspan(length_bytes + header_text.size());
  return with_context(path.string(), [&] {
    SafetensorsFile file{path};
    // The header is an object itself, and so is its metadata.
    if (measure_json(header_text, "the header").objects > max_file_tensors + 2) {
      fail("it has more than the limit of {} tensors; save the model in shards", max_file_tensors);
    }
    const Json header = parse_json_object(header_text, "the header");
    for (const auto& item : header.items()) {
      if (item.key() != "__metadata__") {
        file.tensors.push_back(read_entry(item.key(), item.value(), data));
        file.tensors.back().file = mapping;
      } else if (!item.value().is_null()) {
        file.metadata = text_map(item.value(), "the metadata");
      }
    }
    std::ranges::sort(file.tensors, {}, [](const Tensor& tensor) { return tensor.bytes.data(); });
    check_coverage(file.tensors, data);
    return file;
  });
}

bool is_pickle_name(const std::filesystem::path& path) {
  const std::filesystem::path extension = path.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth" || extension == ".ckpt";
}

void refuse_pickle(const std::filesystem::path& path) {
  fail(
      "{} is a PyTorch pickle, which can run code when it is read; in Python, give its folder to nmgen.load and the "
      "model to nmgen.save, or load it with "
      "torch.load(path, weights_only=True) and save it with safetensors.torch.save_file",
      path.string());
}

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
