// All that the dispatcher and the tuner know of an operation.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "generator/cost.hpp"
#include "generator/kernel.hpp"
#include "generator/target.hpp"
#include "generator/tensor_map.hpp"
#include "generator/tiling.hpp"

namespace nmgen {

struct Candidate {
  std::string_view family;
  Tiling tiling;
  Cost cost;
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
  bool is_minor = false;  ///< It takes little of the time, so a flaw in its code rejects no candidate.
};

/// A plan before it is compiled.
struct Recipe {
  std::vector<Step> steps;
  std::string fingerprint;  ///< Changes when the code does, but not with the problem's variant.

  /// Builds the indices that the steps will ask of the call's operands, and returns the bytes of workspace that they
  /// need. Only operations with such indices have it.
  std::function<size_t(const Call&)> prepare;
};

class Problem {
 public:
  virtual ~Problem() = default;

  /// What winners are stored under: canonical text that omits defaults.
  virtual std::string key() const = 0;

  /// What is compiled in, but does not change the winner.
  virtual std::string variant() const = 0;

  /// At least one, cheapest first.
  virtual std::vector<Candidate> candidates(const Target& target) const = 0;

  /// The candidate that a stored trial names, if there still is one.
  virtual std::optional<Candidate> find(std::string_view family, std::string_view tiling,
                                        const Target& target) const = 0;

  virtual Recipe recipe(const Candidate& candidate, const Target& target) const = 0;
};

}  // namespace nmgen
