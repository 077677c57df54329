#include "cache/contents.hpp"

#include <algorithm>
#include <array>

#include "support/errors.hpp"

namespace nmgen {
namespace {

// In the order of Outcome.
constexpr std::array<std::string_view, 5> outcome_names = {"timed", "verified", "wrong", "rejected", "crashed"};

}  // namespace

std::string_view name_of(Outcome outcome) { return outcome_names.at(static_cast<size_t>(outcome)); }

Outcome parse_outcome(std::string_view name) {
  const auto* found = std::ranges::find(outcome_names, name);
  if (found == outcome_names.end()) fail("a trial has the unknown outcome '{}'", name);
  return static_cast<Outcome>(found - outcome_names.begin());
}

}  // namespace nmgen
