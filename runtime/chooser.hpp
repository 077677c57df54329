#pragma once

#include <filesystem>

#include "cache/optional_cache.hpp"
#include "generator/problem.hpp"
#include "nmgen/plan_info.hpp"

namespace nmgen {

/// The database that is installed beside the program, which need not exist.
std::filesystem::path shipped_database_path();

struct Choice {
  Candidate candidate;
  Recipe recipe;
  PlanSource source;
};

/// Says what runs for a problem. It needs no GPU, so that `nmgen compile` chooses exactly as the runtime will.
class Chooser {
 public:
  Chooser(Target target, const std::filesystem::path& user_database,
          const std::filesystem::path& shipped_database = shipped_database_path());

  /// From the user's database, else the shipped one, else the cost model; but never a kernel that failed the user's
  /// tuning.
  Choice choose(const Problem& problem);

  OptionalCache& user_cache() { return user_; }

 private:
  std::optional<Choice> winner(const Problem& problem, OptionalCache& cache, PlanSource source,
                               std::span<const Trial> user_trials) const;

  Target target_;
  OptionalCache user_;
  OptionalCache shipped_;
};

}  // namespace nmgen
