// A model's folder from a listing that a person, or a fuzzer, can write. A line is one of:
//
//   config.json {"model_type": "llama"}      a JSON file
//   metadata nmgen.version 1                 an entry of the weights' metadata
//   h.0.fc.qweight I32 4 8 : 0x11 -3         a tensor's name, type and shape, and elements' bits that repeat to fill it
#pragma once

#include <algorithm>
#include <sstream>

#include "support/errors.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/temporary_folder.hpp"

inline TestTensor listed_tensor(const std::string& name, std::istream& words) {
  constexpr int64_t max_bytes = 1 << 16;
  TestTensor tensor{{name}};
  words >> tensor.info.type;
  std::string word;
  while (words >> word && word != ":") tensor.info.shape.push_back(std::strtoul(word.c_str(), nullptr, 0) % max_bytes);
  std::vector<int64_t> elements;
  while (words >> word) elements.push_back(std::strtoll(word.c_str(), nullptr, 0));
  if (tensor.info.size_in_bytes() > max_bytes) nmgen::fail("{} is too large for a listing", name);

  tensor.bytes.resize(tensor.info.size_in_bytes());
  const size_t width = nmgen::TensorInfo{name, tensor.info.type, {8}}.size_in_bytes() / 8;
  for (size_t i = 0; !elements.empty() && width > 0 && i < tensor.bytes.size(); ++i) {
    tensor.bytes[i] = static_cast<std::byte>(elements[i / width % elements.size()] >> i % width * 8);
  }
  return tensor;
}

/// Replaces whatever is at `folder`.
inline void put_listed_model(const std::filesystem::path& folder, const std::string& listing) {
  std::filesystem::remove_all(folder);
  std::vector<TestTensor> tensors;
  nmgen::Metadata metadata;
  std::istringstream lines(listing);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string first;
    if (!(words >> first)) continue;
    if (first == "config.json" || first == "quantize_config.json" || first == "model.safetensors.index.json") {
      std::getline(words, line);
      put_file(folder / first, line);
    } else if (first == "metadata") {
      words >> first >> std::ws;
      std::getline(words, metadata[first]);
    } else {
      tensors.push_back(listed_tensor(first, words));
    }
  }
  const bool is_sharded = std::filesystem::exists(folder / "model.safetensors.index.json");
  put_checkpoint(folder / (is_sharded ? "model-1.safetensors" : "model.safetensors"), tensors, metadata);
}
