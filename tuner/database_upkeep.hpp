// Which trials are worth keeping, and which are worth shipping.
#pragma once

#include <span>
#include <vector>

#include "cache/contents.hpp"

namespace nmgen {

// Each takes trials in a database's order. Those of unknown operations and GPUs always count as current.

/// Those of kernels that have changed, for problems that have a winner with a current one. Elsewhere the runtime still
/// uses them.
std::vector<Trial> outdated_trials(std::span<const Trial> trials);

/// All that was recorded of candidates that crashed, so that they are tried afresh. A wrong result stays.
std::vector<Trial> trials_of_crashed(std::span<const Trial> trials);

/// The winner of each problem that has one, and then one trial for each of its closest `rivals`.
std::vector<std::vector<Trial>> podiums(std::span<const Trial> trials, size_t rivals);

}  // namespace nmgen
