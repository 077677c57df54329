#include "formats/layer_filter.hpp"

#include <fnmatch.h>

#include "formats/errors.hpp"

namespace nmgen {

bool names_layer(const std::string& glob, const std::string& layer) {
  return fnmatch(glob.c_str(), layer.c_str(), 0) == 0 || fnmatch(glob.c_str(), (layer + ".weight").c_str(), 0) == 0;
}

bool LayerFilter::matches(const std::vector<std::string>& globs, const std::string& name) {
  bool matched = false;
  for (const std::string& glob : globs) {
    if (names_layer(glob, name)) {
      matched_globs_.insert(glob);
      matched = true;
    }
  }
  return matched;
}

std::string LayerFilter::reason_to_skip(const std::string& name, std::string_view usual_reason) {
  const bool named_by_only = matches(choice_.only, name);
  if (matches(choice_.skip, name)) return fmt::format("named by {}", names_.skip);
  if (named_by_only) return {};
  if (choice_.only.empty() || !usual_reason.empty()) return std::string(usual_reason);
  return fmt::format("not named by {}", names_.only);
}

void LayerFilter::check_globs() const {
  for (const std::string& glob : choice_.only) {
    if (!matched_globs_.contains(glob)) fail("{} '{}' matches no layer; {}", names_.only, glob, glob_advice);
  }
  for (const std::string& glob : choice_.skip) {
    if (!matched_globs_.contains(glob)) {
      warn(fmt::format("{} '{}' matches no layer; {}", names_.skip, glob, glob_advice));
    }
  }
}

}  // namespace nmgen
