#pragma once

#include <set>
#include <string>
#include <string_view>

#include "formats/model_choice.hpp"

namespace nmgen {

/// A matrix that is left as it is.
struct SkippedMatrix {
  std::string name;
  Shape shape;
  std::string reason;
};

/// Whether the glob matches the layer's whole name, with or without `.weight`.
bool names_layer(const std::string& glob, const std::string& layer);

constexpr std::string_view glob_advice = "a glob matches the whole name, as '*.q_proj' does";

/// What messages call the options that take globs.
struct GlobOptionNames {
  std::string_view only = "--only";
  std::string_view skip = "--skip";
  std::string_view prune = "--prune";
};

/// Applies `--only` and `--skip`.
class LayerFilter {
 public:
  explicit LayerFilter(const ModelChoice& choice, GlobOptionNames names = {}) : choice_(choice), names_(names) {}

  /// Why the layer is skipped, or nothing. `usual_reason` is the answer when no glob has a say.
  std::string reason_to_skip(const std::string& name, std::string_view usual_reason);

  /// Call this after the last layer. A glob that matched none is a mistake: an error in `--only`, else a warning.
  void check_globs() const;

 private:
  bool matches(const std::vector<std::string>& globs, const std::string& name);

  const ModelChoice& choice_;
  GlobOptionNames names_;
  std::set<std::string> matched_globs_;
};

}  // namespace nmgen
