// Corrections to the families' cost terms, learnt from one GPU's trials.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "generator/candidate.hpp"

namespace nmgen {

class CostModel {
 public:
  /// What multiplies the time of a launch, and then each member of Cost.
  using Weights = std::array<double, 6>;

  /// The weights under this name serve a family that has none of its own.
  static constexpr std::string_view any_family = "*";

  /// The families' own estimates.
  CostModel() = default;
  explicit CostModel(std::map<std::string, Weights, std::less<>> by_family) : by_family_(std::move(by_family)) {}

  /// Text that is not from `text` gives a model that has learnt nothing.
  static CostModel parse(std::string_view text);
  std::string text() const;

  static double microseconds(const Cost& cost, const Weights& weights);
  double microseconds(const Candidate& candidate) const;

  /// Reorders the first `count` of `candidates`, which are as a Problem gives them, if the first one's family was
  /// learnt. A search seldom tries later ones, so the weights say little of those.
  std::vector<Candidate> ordered(std::vector<Candidate> candidates, size_t count = 32) const;

 private:
  std::map<std::string, Weights, std::less<>> by_family_;
};

}  // namespace nmgen
