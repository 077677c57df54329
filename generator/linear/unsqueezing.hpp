// Large batches of a weight that is held as bitmaps. A product expands each atom again for every tile of tokens. These
// candidates expand it once, into the workspace, and then run the dense layer's plan.
#pragma once

#include "generator/linear/problem.hpp"

namespace nmgen {

constexpr std::string_view unsqueezed_family = "unsqueezed";

/// The largest bucket that has none of them.
constexpr int largest_squeezed_batch = 512;

/// What they add to the end of a call's workspace.
size_t unsqueezing_bytes(const Layout& layout, int64_t m);

// As those of Problem.
std::vector<Candidate> unsqueezing_candidates(const LinearProblem& problem, const Target& target);
std::optional<Candidate> find_unsqueezing(const LinearProblem& problem, std::string_view family,
                                          std::string_view tiling, const Target& target);

/// Nothing for any other candidate.
std::optional<Recipe> unsqueezing_recipe(const LinearProblem& problem, Candidate candidate, const Target& target);

}  // namespace nmgen
