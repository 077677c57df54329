#pragma once

#include "cache/contents.hpp"
#include "generator/problem.hpp"

namespace nmgen {

/// What the tuner would store for the candidate's current kernel.
inline Trial trial_of(const Problem& problem, const Candidate& candidate, const Target& target, double microseconds,
                      Outcome outcome = Outcome::verified) {
  return {target.gpu,
          problem.key(),
          std::string(candidate.family),
          candidate.tiling.text(),
          problem.recipe(candidate, target).fingerprint,
          outcome,
          microseconds};
}

}  // namespace nmgen
