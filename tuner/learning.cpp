#include "tuner/learning.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include <fmt/core.h>

#include "generator/cost_model.hpp"
#include "generator/linear/problem.hpp"
#include "support/parallel.hpp"
#include "tuner/operations.hpp"

namespace nmgen {
namespace {

using Weights = CostModel::Weights;
using Vector = std::vector<double>;

constexpr size_t terms = std::tuple_size_v<Weights>;
constexpr int iterations = 20;
constexpr double longest_step = 0.3;
constexpr double pull_towards_one = 0.1;
constexpr double pinning_pull = 1e9;

/// Families' own weights move problems unlike those timed to other families, so they must cut the regret to this share.
constexpr double clear_gain = 0.8;

/// How much of an error that a whole race shares is forgiven, since it changes no choice.
constexpr double forgiven_share = 0.9;

/// The candidates that were timed for one problem.
struct Race {
  std::string shape;  ///< Races with the same one are too alike to judge each other's fit.
  std::vector<Candidate> candidates;
  std::vector<double> microseconds;
};

/// The normal equations of least squares.
class Equations {
 public:
  explicit Equations(size_t size) : matrix_(size, Vector(size)), right_(size) {}

  void add(const Vector& slopes, double error, double weight) {
    for (size_t i = 0; i < slopes.size(); ++i) {
      if (slopes[i] == 0) continue;
      for (size_t j = 0; j < slopes.size(); ++j) matrix_[i][j] += weight * slopes[i] * slopes[j];
      right_[i] += weight * slopes[i] * error;
    }
  }

  /// The matrix is positive definite, so it needs no pivoting.
  Vector solve() && {
    for (size_t pivot = 0; pivot < right_.size(); ++pivot) {
      for (size_t row = 0; row < right_.size(); ++row) {
        if (row == pivot) continue;
        const double factor = matrix_[row][pivot] / matrix_[pivot][pivot];
        for (size_t j = pivot; j < right_.size(); ++j) matrix_[row][j] -= factor * matrix_[pivot][j];
        right_[row] -= factor * right_[pivot];
      }
    }
    for (size_t i = 0; i < right_.size(); ++i) right_[i] /= matrix_[i][i];
    return std::move(right_);
  }

 private:
  std::vector<Vector> matrix_;
  Vector right_;
};

class Fit {
 public:
  Fit(std::span<const Race* const> races, double family_pull) : races_(races), family_pull_(family_pull) {
    for (const Race* race : races) {
      for (const Candidate& candidate : race->candidates) offsets_.emplace(candidate.family, 0);
    }
    for (size_t index = 0; auto& [family, offset] : offsets_) offset = terms * ++index;
    logarithms_.resize(terms * (1 + offsets_.size()));
  }

  void improve() {
    Equations equations(logarithms_.size());
    for (const Race* race : races_) add_race(*race, equations);
    for (size_t i = 0; i < logarithms_.size(); ++i) {
      Vector only_this(logarithms_.size());
      only_this[i] = 1;
      equations.add(only_this, -logarithms_[i], i < terms ? pull_towards_one : family_pull_);
    }
    const Vector step = std::move(equations).solve();
    double longest = longest_step;
    for (const double length : step) longest = std::max(longest, std::abs(length));
    for (size_t i = 0; i < step.size(); ++i) logarithms_[i] += step[i] * longest_step / longest;
  }

  CostModel model() const {
    std::map<std::string, Weights, std::less<>> by_family;
    by_family.emplace(CostModel::any_family, weights_at(0));
    for (const auto& [family, offset] : offsets_) by_family.emplace(family, weights_at(offset));
    return CostModel(std::move(by_family));
  }

 private:
  Weights weights_at(size_t offset) const {
    Weights weights{};
    for (size_t i = 0; i < terms; ++i)
      weights[i] = std::exp(logarithms_[i] + (offset > 0 ? logarithms_[offset + i] : 0));
    return weights;
  }

  void add_race(const Race& race, Equations& equations) const {
    constexpr double nudge = 1e-4;
    Vector total_slopes(logarithms_.size());
    double total_error = 0;
    for (size_t index = 0; const Candidate& candidate : race.candidates) {
      const size_t offset = offsets_.at(candidate.family);
      const Weights weights = weights_at(offset);
      const double predicted = CostModel::microseconds(candidate.cost, weights);
      Vector slopes(logarithms_.size());
      for (size_t i = 0; i < terms; ++i) {
        Weights nudged = weights;
        nudged[i] *= 1 + nudge;
        slopes[i] = slopes[offset + i] = (CostModel::microseconds(candidate.cost, nudged) / predicted - 1) / nudge;
        total_slopes[i] += slopes[i];
        total_slopes[offset + i] += slopes[i];
      }
      const double error = std::log(race.microseconds[index++] / predicted);
      total_error += error;
      equations.add(slopes, error, 1);
    }
    equations.add(total_slopes, total_error, -forgiven_share / static_cast<double>(race.candidates.size()));
  }

  std::span<const Race* const> races_;
  double family_pull_;
  std::map<std::string_view, size_t> offsets_;  ///< Of each family's own logarithms. Those of all families are first.
  Vector logarithms_;
};

constexpr size_t fewest_candidates = 4;
constexpr size_t fewest_races = 8;
constexpr size_t fewest_shapes = 3;
constexpr size_t most_folds = 5;

/// Only heats count, since finals are timed another way.
Race race_of(std::span<const Trial> trials, const Target& target) {
  const std::optional<LinearProblem> problem = LinearProblem::of_key(trials.front().problem);
  if (trials.front().gpu != target.gpu || !problem || !problem->runs_on(target)) return {};
  Race race{fmt::format("{}x{}", problem->weight.n, problem->weight.k)};
  for (const Trial& trial : trials) {
    if (trial.outcome != Outcome::timed || trial.microseconds == 0 || has_failed(trial.kernel, trials)) continue;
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
  predicted_and_negated.reserve(race.candidates.size());
  for (size_t i = 0; const Candidate& candidate : race.candidates) {
    predicted_and_negated.emplace_back(model.microseconds(candidate), -race.microseconds[i++]);
  }
  return std::log(-std::ranges::min(predicted_and_negated).second / std::ranges::min(race.microseconds));
}

/// By least squares on the logarithms of the times, where what counts most is how those within a race compare. It is
/// Gauss-Newton on the logarithms of the weights, which keeps them positive. A family's weights are those of all
/// families times its own, and each is drawn towards 1, so a family with few trials stays near the others.
CostModel fit_cost_model(std::span<const Race* const> races, double family_pull) {
  Fit fit(races, family_pull);
  for (int i = 0; i < iterations; ++i) fit.improve();
  return fit.model();
}

}  // namespace

std::optional<Lesson> learn_cost_weights(Database& database, const Target& target) {
  const std::vector<Race> races = races_in(database, target);
  std::map<std::string, size_t> fold_of;
  for (const Race& race : races) fold_of.emplace(race.shape, fold_of.size() % most_folds);
  if (races.size() < fewest_races || fold_of.size() < fewest_shapes) return std::nullopt;

  // For each fold that is left out, and then for none: weights that all families share, and weights for each.
  const size_t folds = std::min(fold_of.size(), most_folds);
  std::vector<std::array<CostModel, 2>> models(folds + 1);
  parallel_for(2 * std::ssize(models), [&](int64_t task) {
    const size_t fold = task / 2;
    std::vector<const Race*> used;
    for (const Race& race : races) {
      if (fold_of.at(race.shape) != fold) used.push_back(&race);
    }
    models[fold][task % 2] = fit_cost_model(used, task % 2 == 0 ? pinning_pull : pull_towards_one);
  });

  const auto mean_regret = [&](const auto& model_of_fold) {
    double total = 0;
    for (const Race& race : races) total += regret(model_of_fold(fold_of.at(race.shape)), race);
    return std::expm1(total / static_cast<double>(races.size()));
  };
  const double shared = mean_regret([&](size_t fold) { return models[fold][0]; });
  const double own = mean_regret([&](size_t fold) { return models[fold][1]; });
  const bool is_own = own < clear_gain * shared;
  Lesson lesson{.shapes = std::ssize(fold_of),
                .estimated_regret = mean_regret([](size_t /*fold*/) { return CostModel(); }),
                .learnt_regret = is_own ? own : shared};
  for (const Race& race : races) lesson.trials += std::ssize(race.candidates);
  database.set_cost_weights(lesson.is_kept()
                                ? CostWeights{target.gpu, lesson.trials, models.back()[is_own ? 1 : 0].text()}
                                : CostWeights{target.gpu});
  return lesson;
}

}  // namespace nmgen
