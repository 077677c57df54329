// All that the dispatcher and the tuner know of an operation.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "generator/candidate.hpp"
#include "generator/source.hpp"
#include "generator/target.hpp"

namespace nmgen {

/// A row-major matrix in device memory, and the box of it that one TMA copy moves. Loads past its edges give zeros,
/// and stores past them are dropped.
struct TiledMatrix {
  const void* data = nullptr;
  int element_bytes = 0;  ///< 1, 2, 4 or 8.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_bytes = 0;  ///< From one row to the next.
  int box_rows = 0;
  int box_columns = 0;
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128.

  /// If these have counts, it is the first matrix of a stack of stacks, for `tma_load_stacked`.
  struct Stack {
    int64_t count = 0;
    int64_t bytes = 0;  ///< From one member to the next.
  };
  std::array<Stack, 2> stacks = {};

  bool is_stacked() const { return stacks[0].count != 0; }
};

/// A TiledMatrix as TMA reads it.
struct alignas(64) EncodedTensorMap {
  std::array<uint64_t, 16> opaque;
};

/// What every operation's call has. Each operation derives its own, and only its own steps are given one.
struct Call {
  void* stream = nullptr;
  std::span<std::byte> workspace;
};

/// Launches one step's kernel on the call's stream.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual EncodedTensorMap encode(const TiledMatrix& matrix) const = 0;

  template <class Arguments>
  void launch(int64_t blocks, const Arguments& arguments) const {
    launch_bytes(blocks, std::as_bytes(std::span(&arguments, 1)));
  }

 private:
  virtual void launch_bytes(int64_t blocks, std::span<const std::byte> arguments) const = 0;
};

struct Step {
  Kernel kernel;
  std::function<void(const Call&, const Launcher&)> issue;  ///< A step that a call does not need launches nothing.
};

/// A plan before it is compiled.
struct Recipe {
  std::vector<Step> steps;
  std::string fingerprint;  ///< Changes when the code does, but not with the problem's variant.

  /// Attention's builds any index that the steps read, and returns the bytes of workspace that they need. That of
  /// experts returns the size of the segments that their index must list. Other operations have none.
  std::function<size_t(const Call&)> prepare;
};

class Problem {
 public:
  virtual ~Problem() = default;

  /// What winners are stored under: canonical text that omits defaults.
  virtual std::string key() const = 0;

  /// That of a problem which runs the same kernels, or nearly, and whose winners serve until this one has its own.
  virtual std::string twin_key() const { return key(); }

  /// What is compiled in, but does not change the winner.
  virtual std::string variant() const = 0;

  /// If not, it throws when asked for candidates.
  virtual bool runs_on(const Target& /*target*/) const { return true; }

  /// At least one, cheapest first.
  virtual std::vector<Candidate> candidates(const Target& target) const = 0;

  /// The candidate that a stored trial names, if there still is one.
  virtual std::optional<Candidate> find(std::string_view family, std::string_view tiling,
                                        const Target& target) const = 0;

  virtual Recipe recipe(const Candidate& candidate, const Target& target) const = 0;
};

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

// From an operation's families to its candidates. A family has a `name`, and `axes(problem, target)`, which are empty
// if it refuses. `cost_of(family, tiling)` gives nothing for a tiling that does not fit.

template <class Family>
const Family* family_named(std::span<const Family> families, std::string_view name) {
  const auto found = std::ranges::find(families, name, &Family::name);
  return found == families.end() ? nullptr : &*found;
}

/// A `cost_of` for families whose `design` has the cost.
auto design_cost(const auto& problem, const Target& target) {
  return [&](const auto& family, const Tiling& tiling) {
    const auto design = family.design(problem, target, tiling);
    return design ? std::optional(design->cost) : std::nullopt;
  };
}

/// Cheapest first.
template <class Family>
std::vector<Candidate> all_candidates(std::span<const Family> families, const auto& problem, const Target& target,
                                      const auto& cost_of) {
  std::multimap<double, Candidate> by_time;
  for (const Family& family : families) {
    const std::vector<Axis> axes = family.axes(problem, target);
    if (axes.empty()) continue;
    Tiling::for_each(axes, [&](const Tiling& tiling) {
      if (const std::optional<Cost> cost = cost_of(family, tiling)) {
        by_time.emplace(cost->microseconds(), Candidate{family.name, tiling, *cost});
      }
    });
  }
  std::vector<Candidate> found;
  found.reserve(by_time.size());
  for (auto& [time, candidate] : by_time) found.push_back(std::move(candidate));
  return found;
}

/// `family` may be null.
template <class Family>
std::optional<Candidate> find_candidate(const Family* family, std::string_view tiling, const auto& problem,
                                        const Target& target, const auto& cost_of) {
  const std::vector<Axis> axes = family != nullptr ? family->axes(problem, target) : std::vector<Axis>();
  std::optional<Tiling> parsed = axes.empty() ? std::nullopt : Tiling::parse(tiling, axes);
  const std::optional<Cost> cost = parsed ? cost_of(*family, *parsed) : std::nullopt;
  if (!parsed || !cost) return std::nullopt;
  return Candidate{family->name, *std::move(parsed), *cost};
}

}  // namespace nmgen
