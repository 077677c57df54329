#include "runtime/chooser.hpp"

#include <utility>

#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

bool has_failed(std::string_view kernel, std::span<const Trial> trials) {
  return std::ranges::any_of(trials,
                             [&](const Trial& trial) { return disqualifies(trial.outcome) && trial.kernel == kernel; });
}

}  // namespace

Chooser::Chooser(Target target, const std::filesystem::path& user_database, ShippedResults shipped)
    : target_(std::move(target)), user_(user_database, Database::Access::write, warn), shipped_(shipped) {}

Choice Chooser::choose(const Problem& problem) {
  const std::vector<Trial> trials = user_.trials(target_.gpu, problem.key());
  if (auto choice = winner(problem, trials, PlanSource::user_database, trials)) return *std::move(choice);
  const std::vector<Trial> shipped = shipped_.trials(target_.gpu, problem.key());
  if (auto choice = winner(problem, shipped, PlanSource::shipped_database, trials)) return *std::move(choice);
  for (const Candidate& candidate : cost_model_for(target_.gpu, user_, shipped_).ordered(problem.candidates(target_))) {
    Choice choice{candidate, problem.recipe(candidate, target_), PlanSource::cost_model};
    if (!has_failed(choice.recipe.fingerprint, trials)) return choice;
  }
  fail("every kernel for {} was wrong or crashed when it was tuned; `nmgen db prune --crashed` forgets the crashes",
       problem.key());
}

/// A tiling that won with an earlier version of its kernel is still a better guess than the cost model's.
std::optional<Choice> Chooser::winner(const Problem& problem, std::span<const Trial> trials, PlanSource source,
                                      std::span<const Trial> user_trials) const {
  std::optional<Choice> fastest_outdated;
  for (const Trial& trial : trials) {
    if (trial.gpu != target_.gpu || trial.outcome != Outcome::verified || has_failed(trial.kernel, trials)) continue;
    const std::optional<Candidate> candidate = problem.find(trial.family, trial.tiling, target_);
    if (!candidate) continue;
    Choice choice{*candidate, problem.recipe(*candidate, target_), source};
    if (has_failed(choice.recipe.fingerprint, user_trials)) continue;
    if (choice.recipe.fingerprint == trial.kernel) return choice;
    if (!fastest_outdated) fastest_outdated = std::move(choice);
  }
  return fastest_outdated;
}

std::vector<std::string> BinarySet::compile_missing() {
  const std::map<std::string, Kernel> kernels = std::exchange(missing_, {});
  std::vector<std::string> keys;
  for (const auto& [key, kernel] : kernels) {
    require_compiling_allowed(kernel);
    keys.push_back(key);
    binaries_.emplace(key, Compiled{});
  }
  parallel_for(std::ssize(keys),
               [&](int64_t i) { binaries_.at(keys[i]) = compiler_.try_compile(kernels.at(keys[i]), target_); });
  return keys;
}

std::span<const std::byte> BinarySet::binary(const std::string& key) const {
  const Compiled& compiled = binaries_.at(key);
  if (compiled.binary.empty()) throw Error(compiled.flaw);
  return compiled.binary;
}

}  // namespace nmgen
