#include "tuner/learning.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "support/parallel.hpp"
#include "tuner/cost_fit.hpp"
#include "tuner/stored_problem.hpp"

namespace nmgen {
namespace {

constexpr size_t fewest_candidates = 4;
constexpr size_t fewest_races = 8;
constexpr size_t fewest_shapes = 3;
constexpr size_t most_folds = 5;

/// Only heats count, since finals are timed another way.
Race race_of(std::span<const Trial> trials, const Target& target) {
  const std::optional<LinearProblem> problem = linear_problem_of(trials.front().problem);
  if (trials.front().gpu != target.gpu || !problem || !can_run(target, problem->weight.quant)) return {};
  Race race{fmt::format("{}x{}", problem->weight.n, problem->weight.k)};
  for (const Trial& trial : trials) {
    const auto disqualifies_it = [&](const Trial& other) {
      return disqualifies(other.outcome) && other.kernel == trial.kernel;
    };
    if (trial.outcome != Outcome::timed || trial.microseconds == 0) continue;
    if (std::ranges::any_of(trials, disqualifies_it)) continue;
    if (std::optional<Candidate> candidate = current_candidate(trial, *problem, target)) {
      race.candidates.push_back(*std::move(candidate));
      race.microseconds.push_back(trial.microseconds);
    }
  }
  return race;
}

std::vector<Race> races_in(const Database& database, const Target& target) {
  const std::vector<Trial> trials = database.contents().trials;
  const std::vector<std::span<const Trial>> problems = by_problem(trials);
  std::vector<Race> races(problems.size());
  parallel_for(std::ssize(races), [&](int64_t i) { races[i] = race_of(problems[i], target); });
  std::erase_if(races, [](const Race& race) { return race.candidates.size() < fewest_candidates; });
  return races;
}

/// As a logarithm. Of candidates that the model cannot tell apart, it is given the slowest.
double regret(const CostModel& model, const Race& race) {
  std::vector<std::pair<double, double>> predicted_and_negated;
  for (size_t i = 0; const Candidate& candidate : race.candidates) {
    predicted_and_negated.emplace_back(model.microseconds(candidate), -race.microseconds[i++]);
  }
  return std::log(-std::ranges::min(predicted_and_negated).second / std::ranges::min(race.microseconds));
}

}  // namespace

std::optional<Lesson> learn_cost_weights(Database& database, const Target& target) {
  const std::vector<Race> races = races_in(database, target);
  std::map<std::string, size_t> fold_of;
  for (const Race& race : races) fold_of.emplace(race.shape, fold_of.size() % most_folds);
  if (races.size() < fewest_races || fold_of.size() < fewest_shapes) return std::nullopt;

  // Each leaves out one fold, but for the last.
  std::vector<CostModel> models(std::min(fold_of.size(), most_folds) + 1);
  parallel_for(std::ssize(models), [&](int64_t index) {
    std::vector<const Race*> used;
    for (const Race& race : races) {
      if (index == std::ssize(models) - 1 || fold_of.at(race.shape) != static_cast<size_t>(index))
        used.push_back(&race);
    }
    models[index] = fit_cost_model(used);
  });

  Lesson lesson{.shapes = std::ssize(fold_of)};
  for (const Race& race : races) {
    lesson.trials += std::ssize(race.candidates);
    lesson.estimated_regret += regret({}, race);
    lesson.learnt_regret += regret(models[fold_of.at(race.shape)], race);
  }
  for (double* total : {&lesson.estimated_regret, &lesson.learnt_regret}) {
    *total = std::expm1(*total / static_cast<double>(races.size()));
  }
  database.set_cost_weights(lesson.is_kept() ? CostWeights{target.gpu, lesson.trials, models.back().text()}
                                             : CostWeights{target.gpu});
  return lesson;
}

}  // namespace nmgen
