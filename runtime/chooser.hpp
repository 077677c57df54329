#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cache/optional_cache.hpp"
#include "cache/shipped.hpp"
#include "generator/compiler/compiler.hpp"
#include "generator/cost_model.hpp"
#include "generator/problem.hpp"
#include "nmgen/plan_info.hpp"
#include "support/errors.hpp"

namespace nmgen {

struct Choice {
  Candidate candidate;
  Recipe recipe;
  PlanSource source;
  std::string sibling;  ///< As in PlanInfo.
};

/// The user's or the shipped one, whichever has learnt from more trials. `Cache` is a Database or an OptionalCache.
template <class Cache>
CostModel cost_model_for(std::string_view gpu, Cache& user, const ShippedResults& shipped) {
  return CostModel::parse(std::max(user.cost_weights(gpu), shipped.cost_weights(gpu)).weights);
}

/// Of any kind that serves in place of the compiler's own.
template <class Cache>
std::optional<std::vector<std::byte>> stored_binary(const Kernel& kernel, const Compiler& compiler,
                                                    const Target& target, Cache& cache) {
  for (const std::string& key : binary_keys(kernel, compiler, target)) {
    if (auto cubin = cache.cubin(key)) return cubin;
  }
  return std::nullopt;
}

/// The binaries of some recipes: those that a cache has, and the rest compiled on all cores.
class BinarySet {
 public:
  BinarySet(const Compiler& compiler, const Target& target) : compiler_(compiler), target_(target) {}

  /// `Cache` is a Database or an OptionalCache.
  template <class Cache>
  void need(const Kernel& kernel, Cache& cache) {
    std::string key = key_of(kernel);
    if (binaries_.contains(key) || missing_.contains(key)) return;
    if (auto cubin = stored_binary(kernel, compiler_, target_, cache)) {
      binaries_.emplace(std::move(key), Compiled{*std::move(cubin)});
    } else {
      missing_.emplace(std::move(key), kernel);
    }
  }

  template <class Cache>
  void need(const Recipe& recipe, Cache& cache) {
    for (const Step& step : recipe.steps) need(step.kernel, cache);
  }

  /// Compiles what was needed and not found, and returns those keys. A kernel that fails is kept with no binary, and
  /// with the compiler's error as its flaw.
  std::vector<std::string> compile_missing();

  /// Throws the compiler's error, if there was one.
  std::span<const std::byte> binary(const std::string& key) const;

  std::string key_of(const Kernel& kernel) const { return binary_key(kernel, compiler_, target_); }
  const std::map<std::string, Compiled>& all() const { return binaries_; }

 private:
  const Compiler& compiler_;
  const Target& target_;
  std::map<std::string, Compiled> binaries_;
  std::map<std::string, Kernel> missing_;
};

/// What some problems run, ready to load.
struct CompiledChoices {
  std::vector<Choice> choices;
  BinarySet binaries;
  Contents additions;  ///< What the database lacks: their new cubins, and a trial of each kernel that spilled.
};

/// Says what runs for a problem. It needs no GPU, so that `nmgen compile` chooses exactly as the runtime will.
class Chooser {
 public:
  Chooser(Target target, const std::filesystem::path& user_database,
          ShippedResults shipped = ShippedResults::built_in());

  /// From the user's database, else the shipped results, else those of a sibling GPU, else all that for the problem's
  /// twin, else the cost model; but never a kernel that failed the user's tuning, or whose clusters do not fit.
  Choice choose(const Problem& problem);

  /// Chooses likewise, and finds or compiles each kernel but those for which `is_loaded` holds. It writes nothing.
  /// - If nothing can be compiled, a problem takes what the user's database has of any sibling's choice, so that one
  ///   `nmgen compile` serves the whole architecture.
  /// - If it `avoids_spills`, an untuned choice that turns out to spill gives way to the next.
  CompiledChoices choose_and_compile(std::span<const Problem* const> problems, const Compiler& compiler,
                                     const std::function<bool(const Kernel&)>& is_loaded = {});

  /// Only on Hopper have the families' estimates been held against timings, spills and all.
  bool avoids_spills() const { return !target_.has_wgmma(); }

  OptionalCache& user_cache() { return user_; }

 private:
  class Deliberation;

  Choice choose_obtainable(const Problem& problem, const Compiler& compiler);

  /// Returns whether the choice should give way.
  bool note_spills(const Problem& problem, const Choice& choice, const Compiler& compiler, CompiledChoices& compiled);

  Target target_;
  OptionalCache user_;
  ShippedResults shipped_;
  std::set<std::pair<std::string, std::string>> spills_;  ///< A problem's key and a source's hash, as in their trial.
};

}  // namespace nmgen
