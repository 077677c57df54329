#pragma once

#include "generator/problem.hpp"

namespace nmgen {

/// A problem with nothing to tune, whose kernels are compiled and cached like any others.
class FixedProblem : public Problem {
 public:
  std::string variant() const override { return {}; }
  std::vector<Candidate> candidates(const Target& /*target*/) const override { return {{.family = "fixed"}}; }

  std::optional<Candidate> find(std::string_view /*family*/, std::string_view /*tiling*/,
                                const Target& /*target*/) const override {
    return std::nullopt;
  }
};

}  // namespace nmgen
