// Which pattern each layer is pruned to.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/layer_filter.hpp"
#include "nmgen/types.hpp"

namespace nmgen {

struct PruneRule {
  Pattern pattern;  ///< `dense` removes nothing.
  std::string glob = "*";

  /// Reads `GLOB=PATTERN`, or a bare `PATTERN`.
  static PruneRule parse(std::string_view text);

  bool is_default() const { return glob == "*"; }
};

/// For each layer, the pattern of the last rule that matches it, or else `dense`. A default yields to every other rule,
/// wherever it stands. Throws if another matches no layer, and warns if later ones take all of its layers.
std::vector<Pattern> prune_patterns(std::vector<PruneRule> rules, const std::vector<std::string>& layers,
                                    GlobOptionNames names = {});

}  // namespace nmgen
