#include "generator/cost_model.hpp"

#include <algorithm>
#include <locale>
#include <span>
#include <sstream>

#include <fmt/format.h>

namespace nmgen {

CostModel CostModel::parse(std::string_view text) {
  std::istringstream words{std::string(text)};
  words.imbue(std::locale::classic());
  CostModel model;
  for (std::string family; words >> family;) {
    for (double& weight : model.by_family_[family]) {
      if (!(words >> weight) || weight <= 0) return {};
    }
  }
  return model;
}

std::string CostModel::text() const {
  std::vector<std::string> parts;
  parts.reserve(by_family_.size());
  for (const auto& [family, weights] : by_family_) {
    parts.push_back(fmt::format("{} {:.4g}", family, fmt::join(weights, " ")));
  }
  return fmt::to_string(fmt::join(parts, " "));
}

double CostModel::microseconds(const Cost& cost, const Weights& weights) {
  static const double launch = Cost().microseconds();
  Cost weighed = cost;
  weighed.memory_bytes *= weights[1];
  weighed.l2_bytes *= weights[2];
  weighed.cycles *= weights[3];
  weighed.round_trips *= weights[4];
  weighed.idle_cycles *= weights[5];
  return (weights[0] - 1) * launch + weighed.microseconds();
}

double CostModel::microseconds(const Candidate& candidate) const {
  auto found = by_family_.find(candidate.family);
  if (found == by_family_.end()) found = by_family_.find(any_family);
  return found == by_family_.end() ? candidate.cost.microseconds() : microseconds(candidate.cost, found->second);
}

std::vector<Candidate> CostModel::ordered(std::vector<Candidate> candidates, size_t count) const {
  const std::span first = std::span(candidates).first(std::min(candidates.size(), count));
  if (!first.empty() && by_family_.contains(first.front().family)) {
    std::ranges::stable_sort(first, {}, [&](const Candidate& candidate) { return microseconds(candidate); });
  }
  return candidates;
}

}  // namespace nmgen
