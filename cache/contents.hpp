// What a database holds, as values. Two of these join as a union, in either order.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nmgen {

enum class Outcome {
  timed,     ///< It ran, but a faster candidate was verified first.
  verified,  ///< It ran, and matched the reference.
  wrong,     ///< It ran, and did not.
  rejected,  ///< It did not compile, or could not be launched.
  crashed,   ///< It faulted or hung.
};

/// What happened to one candidate. Trials are only ever added, so merging databases is a union.
struct Trial {
  std::string gpu;
  std::string problem;
  std::string family;
  std::string tiling;
  std::string kernel;  ///< A hash of the source that was tried, which tells whether it is still the current one.
  Outcome outcome = Outcome::timed;
  double microseconds = 0;  ///< Zero if it was not timed.
  std::string detail;       ///< Why it failed.
  std::string software;     ///< The driver and compiler that it was measured with.

  bool operator==(const Trial&) const = default;
};

/// What the cost model has learnt of one GPU.
struct CostWeights {
  std::string gpu;
  int64_t samples = 0;  ///< The trials that it was fitted to. Of two fits, the one with more is used.
  std::string weights;

  auto operator<=>(const CostWeights&) const = default;  // NOLINT(modernize-use-nullptr): it has no pointer.
};

/// One row of `nmgen bench`, in microseconds. A peer that did not run has zero.
struct Timing {
  std::string gpu;
  std::string problem;
  int64_t m = 0;
  int64_t taken = 0;  ///< In seconds since 1970.
  std::string layer;
  double nmgen = 0;
  double floor = 0;
  double cublas = 0;
  double cusparselt = 0;

  bool operator==(const Timing&) const = default;
};

using Cubins = std::map<std::string, std::vector<std::byte>>;

struct Contents {
  std::vector<Trial> trials;
  std::vector<CostWeights> cost_weights;
  std::vector<Timing> timings;
  Cubins cubins;

  bool operator==(const Contents&) const = default;
};

std::string_view name_of(Outcome outcome);

/// Throws unless `name` is that of an outcome.
Outcome parse_outcome(std::string_view name);

/// Whether a kernel with such a trial must never run.
inline bool disqualifies(Outcome outcome) { return outcome == Outcome::wrong || outcome == Outcome::crashed; }

inline bool has_failed(std::string_view kernel, std::span<const Trial> trials) {
  return std::ranges::any_of(trials,
                             [&](const Trial& trial) { return disqualifies(trial.outcome) && trial.kernel == kernel; });
}

}  // namespace nmgen
