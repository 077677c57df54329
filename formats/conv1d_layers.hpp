// transformers' Conv1D layers, which keep their weight as [k, n]. Their names do not tell them from linear ones:
// GPT-2's `c_proj` is one, and StarCoder's is not.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "formats/model_tensor.hpp"

namespace nmgen {

class Conv1dLayers {
 public:
  Conv1dLayers() = default;

  /// Call it before quantised weights are joined. `config` is empty where there is none.
  Conv1dLayers(const std::map<std::string, ModelTensor>& tensors, const std::filesystem::path& config);

  bool contains(std::string_view layer) const;

 private:
  std::map<std::string, bool, std::less<>> by_shapes_;  ///< For each block in which a bias shows the orientation.
  std::multimap<std::string, std::string> model_types_;
};

}  // namespace nmgen
