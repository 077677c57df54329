#pragma once

#include <string>

namespace nmgen {

enum class PlanSource { user_database, shipped_database, cost_model };

/// What runs for a problem, and who chose it.
struct PlanInfo {
  std::string family;
  std::string tiling;
  PlanSource source = PlanSource::cost_model;
};

}  // namespace nmgen
