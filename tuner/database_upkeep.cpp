#include "tuner/database_upkeep.hpp"

#include <algorithm>

#include "cache/contents.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"
#include "tuner/operations.hpp"

namespace nmgen {
namespace {

bool is_same_candidate(const Trial& a, const Trial& b) {
  return a.family == b.family && a.tiling == b.tiling && a.kernel == b.kernel;
}

std::optional<Target> known_target(std::string_view gpu) try { return Target::named(gpu); } catch (const Error&) {
  return std::nullopt;
}

/// The trials of one problem.
struct Record {
  explicit Record(std::span<const Trial> trials) {
    const std::unique_ptr<Problem> problem = problem_of(trials.front().problem);
    const std::optional<Target> target = known_target(trials.front().gpu);
    const bool can_tell = problem && target && problem->runs_on(*target);
    for (const Trial& trial : trials) {
      (!can_tell || current_candidate(trial, *problem, *target) ? current : outdated).push_back(trial);
    }
  }

  std::vector<Trial> current;
  std::vector<Trial> outdated;
};

bool is_disqualified(const Trial& trial, std::span<const Trial> trials) {
  return std::ranges::any_of(
      trials, [&](const Trial& other) { return disqualifies(other.outcome) && is_same_candidate(trial, other); });
}

/// Empty if none is verified.
std::vector<Trial> podium_of(std::span<const Trial> trials, size_t rivals) {
  const auto winner = std::ranges::find_if(trials, [&](const Trial& trial) {
    return trial.outcome == Outcome::verified && !is_disqualified(trial, trials);
  });
  if (winner == trials.end()) return {};
  std::vector<Trial> podium = {*winner};
  for (const Trial& trial : trials) {
    if (podium.size() > rivals) break;
    const bool is_there = std::ranges::any_of(podium, [&](const Trial& one) { return is_same_candidate(one, trial); });
    if (trial.microseconds > 0 && !is_there && !is_disqualified(trial, trials)) podium.push_back(trial);
  }
  return podium;
}

/// What `select` takes from each problem's record.
std::vector<std::vector<Trial>> from_each_record(std::span<const Trial> trials, const auto& select) {
  const std::vector<std::span<const Trial>> problems = by_problem(trials);
  std::vector<std::vector<Trial>> taken(problems.size());
  parallel_for(std::ssize(problems), [&](int64_t i) { taken[i] = select(Record(problems[i])); });
  std::erase(taken, std::vector<Trial>());
  return taken;
}

}  // namespace

std::vector<Trial> outdated_trials(std::span<const Trial> trials) {
  const auto select = [](const Record& record) {
    return podium_of(record.current, 0).empty() ? std::vector<Trial>() : record.outdated;
  };
  std::vector<Trial> all;
  for (const std::vector<Trial>& some : from_each_record(trials, select))
    all.insert(all.end(), some.begin(), some.end());
  return all;
}

std::vector<Trial> trials_of_crashed(std::span<const Trial> trials) {
  std::vector<Trial> found;
  for (const std::span<const Trial> problem : by_problem(trials)) {
    std::ranges::copy_if(problem, std::back_inserter(found), [&](const Trial& trial) {
      return trial.outcome != Outcome::wrong && std::ranges::any_of(problem, [&](const Trial& other) {
               return other.outcome == Outcome::crashed && is_same_candidate(trial, other);
             });
    });
  }
  return found;
}

std::vector<std::vector<Trial>> podiums(std::span<const Trial> trials, size_t rivals) {
  return from_each_record(trials, [&](const Record& record) {
    const std::vector<Trial> podium = podium_of(record.current, rivals);
    return podium.empty() ? podium_of(record.outdated, rivals) : podium;
  });
}

}  // namespace nmgen
