// From what a database holds back to the problems and candidates of each operation.
#pragma once

#include <memory>

#include "cache/contents.hpp"
#include "generator/problem.hpp"

namespace nmgen {

/// Of any operation. Null for a key that this version would not write.
std::unique_ptr<Problem> problem_of(std::string_view key);

/// The candidate that a trial of `problem` names, unless it is gone or its kernel has changed since.
std::optional<Candidate> current_candidate(const Trial& trial, const Problem& problem, const Target& target);

/// The runs of `trials` that have one GPU and problem. They must be grouped so already, as a database gives them.
std::vector<std::span<const Trial>> by_problem(std::span<const Trial> trials);

}  // namespace nmgen
