#include "formats/prune_rules.hpp"

#include <algorithm>

#include "formats/errors.hpp"

namespace nmgen {

PruneRule PruneRule::parse(std::string_view text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) return {Pattern::parse(text)};
  if (equals == 0) fail("'{}' has no glob: write GLOB=PATTERN, as in '*.mlp.*=2:4'", text);
  return {Pattern::parse(text.substr(equals + 1)), std::string(text.substr(0, equals))};
}

std::vector<Pattern> prune_patterns(std::vector<PruneRule> rules, const std::vector<std::string>& layers,
                                    GlobOptionNames names) {
  std::stable_partition(rules.begin(), rules.end(), [](const PruneRule& rule) { return rule.is_default(); });
  std::vector<Pattern> patterns(layers.size());
  std::vector<const PruneRule*> deciders(layers.size());
  for (const PruneRule& rule : rules) {
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!names_layer(rule.glob, layers[i])) continue;
      patterns[i] = rule.pattern;
      deciders[i] = &rule;
    }
    if (!rule.is_default() && std::ranges::count(deciders, &rule) == 0) {
      fail("{} '{}' matches no selected layer; {}", names.prune, rule.glob, glob_advice);
    }
  }
  for (const PruneRule& rule : rules) {
    if (rule.is_default() || std::ranges::count(deciders, &rule) > 0) continue;
    warn(
        fmt::format("{} '{}' decides no layer, since the last glob that matches a layer wins", names.prune, rule.glob));
  }
  return patterns;
}

}  // namespace nmgen
