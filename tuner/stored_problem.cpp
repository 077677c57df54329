#include "tuner/stored_problem.hpp"

#include <algorithm>
#include <charconv>

#include "support/errors.hpp"

namespace nmgen {
namespace {

/// Empty if the key has no such field.
std::string_view field_of(std::string_view key, std::string_view name) {
  const size_t start = key.find(fmt::format(" {}=", name));
  if (start == std::string_view::npos) return {};
  key.remove_prefix(start + name.size() + 2);
  return key.substr(0, key.find(' '));
}

int64_t number_of(std::string_view key, std::string_view name) {
  const std::string_view digits = field_of(key, name);
  int64_t number = 0;
  std::from_chars(digits.begin(), digits.end(), number);
  return number;
}

}  // namespace

std::optional<LinearProblem> linear_problem_of(std::string_view key) try {
  WeightInfo info{number_of(key, "n"), number_of(key, "k"), parse_dtype(field_of(key, "dtype")),
                  Pattern::parse(field_of(key, "pattern"))};
  if (const std::string_view quant = field_of(key, "quant"); !quant.empty()) {
    info.quant = Quant::parse(quant, info.dtype);
  }
  info.permuted = number_of(key, "permuted") == 1;
  LinearProblem problem(info, number_of(key, "m"), Activation::none, number_of(key, "gated") == 1,
                        fp32_products(number_of(key, "exact") == 1, number_of(key, "fast") == 1));
  return problem.key() == key ? std::optional(std::move(problem)) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

std::optional<Candidate> current_candidate(const Trial& trial, const Problem& problem, const Target& target) {
  std::optional<Candidate> candidate = problem.find(trial.family, trial.tiling, target);
  if (candidate && problem.recipe(*candidate, target).fingerprint != trial.kernel) candidate.reset();
  return candidate;
}

std::vector<std::span<const Trial>> by_problem(std::span<const Trial> trials) {
  std::vector<std::span<const Trial>> runs;
  while (!trials.empty()) {
    const auto end = std::ranges::find_if(trials, [&first = trials.front()](const Trial& trial) {
      return trial.gpu != first.gpu || trial.problem != first.problem;
    });
    runs.emplace_back(trials.begin(), end);
    trials = {end, trials.end()};
  }
  return runs;
}

}  // namespace nmgen
