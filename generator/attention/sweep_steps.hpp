#pragma once

#include "generator/attention/family.hpp"

namespace nmgen {

/// Each sweep and its merge, and the preparing step that builds their indices.
Recipe recipe_of(std::span<const Sweep> sweeps, const AttentionProblem& problem, const Target& target);

}  // namespace nmgen
