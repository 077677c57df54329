// Small checkpoints for tests.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "formats/safetensors/file.hpp"
#include "tests/support/values.hpp"

struct TestTensor {
  nmgen::TensorInfo info;
  std::vector<std::byte> bytes;
};

inline TestTensor float_tensor(const std::string& name, const std::vector<int64_t>& shape,
                               const std::vector<float>& values, nmgen::DType dtype = nmgen::DType::fp32) {
  return {{name, nmgen::tensor_type(dtype), shape}, nmgen::from_floats(values, dtype)};
}

/// A random [n, k] matrix that fills `pattern`.
inline TestTensor weight_tensor(const std::string& name, int64_t n, int64_t k, std::string_view pattern = "2:4",
                                nmgen::DType dtype = nmgen::DType::bf16) {
  return {{name, nmgen::tensor_type(dtype), {n, k}}, random_matrix({n, k, dtype, nmgen::Pattern::parse(pattern)})};
}

/// Makes the folders above it too, and replaces any file that is there.
inline void put_checkpoint(const std::filesystem::path& path, const std::vector<TestTensor>& tensors,
                           const nmgen::Metadata& metadata = {{"format", "pt"}}) {
  std::filesystem::create_directories(path.parent_path());
  std::filesystem::remove(path);
  std::vector<nmgen::TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const TestTensor& tensor : tensors) infos.push_back(tensor.info);
  const nmgen::SafetensorsWriter writer(path, infos, metadata);
  for (const TestTensor& tensor : tensors) writer.write(tensor.info.name, 0, tensor.bytes);
}
