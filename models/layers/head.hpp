// A language model's output head, which is quantised only on request.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace nmgen {

/// Whether the layer is named as the one that gives the logits.
bool is_language_head(std::string_view layer);

struct Head {
  std::string layer;
  std::string tensor;  ///< Its own weight, or the embedding's if the checkpoint leaves it to be tied to that.
};

/// `matrices` are the names of a model's tensors, and `config` is empty where it has none. Throws unless they show one.
Head find_head(const std::vector<std::string>& matrices, const std::filesystem::path& config);

}  // namespace nmgen
