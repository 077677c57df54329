#include "runtime/chooser.hpp"

#include <numeric>
#include <utility>

#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

/// A sibling's winner may be expected to do this much worse here than there, each against the best estimate. More than
/// that means another wave of blocks.
constexpr double tolerated_misfit = 1.25;

// A few spilled words cost less than a poor tiling, and each rival takes a compilation.
constexpr size_t most_rivals_of_spill = 16;
constexpr double slowest_rival_of_spill = 1.5;

/// Its estimate, over that of the cost model's favourite.
double expected_regret(const Problem& problem, const Candidate& candidate, const Target& target) {
  return candidate.cost.microseconds() / problem.candidates(target).front().cost.microseconds();
}

}  // namespace

/// The choice for one problem on one GPU.
class Chooser::Deliberation {
 public:
  Deliberation(Chooser& chooser, const Problem& problem, const Target& target)
      : chooser_(chooser),
        problem_(problem),
        target_(target),
        key_(problem.key()),
        twin_key_(problem.twin_key()),
        own_trials_(chooser.user_.trials(target.gpu, key_)),
        twins_trials_(has_twin() ? chooser.user_.trials(target.gpu, twin_key_) : std::vector<Trial>()) {}

  Choice choice() const {
    if (auto found = tuned(key_, own_trials_)) return *std::move(found);
    if (auto found = has_twin() ? tuned(twin_key_, twins_trials_) : std::nullopt) return *std::move(found);
    if (auto found = estimated()) return *std::move(found);
    fail("every kernel for {} was wrong or crashed when it was tuned; `nmgen db prune --crashed` forgets the crashes",
         key_);
  }

  bool may_run(const Recipe& recipe) const {
    if (has_failed(recipe.fingerprint, own_trials_) || has_failed(recipe.fingerprint, twins_trials_)) return false;
    return std::ranges::all_of(recipe.steps,
                               [&](const Step& step) { return target_.multiprocessors_for(step.kernel.cluster) > 0; });
  }

 private:
  bool has_twin() const { return twin_key_ != key_; }

  /// The user's winner for that key, or else the shipped one, or else a sibling's.
  std::optional<Choice> tuned(const std::string& key, std::span<const Trial> users_trials) const {
    if (auto found = winner(target_, users_trials, PlanSource::user_database)) return found;
    const std::vector<Trial> shipped = chooser_.shipped_.trials(target_.gpu, key);
    if (auto found = winner(target_, shipped, PlanSource::shipped_database)) return found;
    for (const Target& sibling : target_.siblings()) {
      if (sibling.gpu == target_.gpu) continue;
      for (const std::vector<Trial>& trials : {chooser_.user_.trials(sibling.gpu, key), shipped}) {
        std::optional<Choice> found = winner(sibling, trials, PlanSource::sibling);
        if (found && carries_over(found->candidate, sibling)) return found;
      }
    }
    return std::nullopt;
  }

  /// Of those trials that ran on `measured`. A tiling that won with an earlier version of its kernel is still a better
  /// guess than the cost model's.
  std::optional<Choice> winner(const Target& measured, std::span<const Trial> trials, PlanSource source) const {
    std::optional<Choice> fastest_outdated;
    for (const Trial& trial : trials) {
      if (trial.gpu != measured.gpu || trial.outcome != Outcome::verified || has_failed(trial.kernel, trials)) continue;
      const std::optional<Candidate> candidate = problem_.find(trial.family, trial.tiling, target_);
      if (!candidate) continue;
      Choice found{*candidate, problem_.recipe(*candidate, target_), source,
                   source == PlanSource::sibling ? measured.gpu : ""};
      if (!may_run(found.recipe) || has_failed(found.recipe.fingerprint, trials)) continue;
      if (found.recipe.fingerprint == trial.kernel) return found;
      if (!fastest_outdated) fastest_outdated = std::move(found);
    }
    return fastest_outdated;
  }

  /// The cost model's favourite, or a close rival if that is known to spill.
  std::optional<Choice> estimated() const {
    std::optional<Choice> favourite;
    size_t rivals = 0;
    for (const Candidate& candidate : cost_model().ordered(problem_.candidates(target_))) {
      if (favourite &&
          (++rivals > most_rivals_of_spill ||
           candidate.cost.microseconds() > slowest_rival_of_spill * favourite->candidate.cost.microseconds())) {
        break;
      }
      Choice found{candidate, problem_.recipe(candidate, target_), PlanSource::cost_model};
      if (!may_run(found.recipe)) continue;
      if (std::ranges::none_of(found.recipe.steps, [&](const Step& step) { return spills(step.kernel); })) return found;
      if (!favourite) favourite = std::move(found);
    }
    return favourite;
  }

  bool spills(const Kernel& kernel) const {
    if (!chooser_.avoids_spills()) return false;
    const std::string hash = source_hash(kernel.source);
    return chooser_.spills_.contains({key_, hash}) || std::ranges::any_of(own_trials_, [&](const Trial& trial) {
             return trial.outcome == Outcome::rejected && trial.kernel == hash;
           });
  }

  bool carries_over(const Candidate& here, const Target& sibling) const {
    if (sibling.multiprocessors == target_.multiprocessors) return true;
    const std::optional<Candidate> there = problem_.find(here.family, here.tiling.text(), sibling);
    return there &&
           expected_regret(problem_, here, target_) <= tolerated_misfit * expected_regret(problem_, *there, sibling);
  }

  /// The GPU's own, or else that of the nearest sibling that has one.
  CostModel cost_model() const {
    CostModel model = cost_model_for(target_.gpu, chooser_.user_, chooser_.shipped_);
    for (const Target& sibling : target_.siblings()) {
      if (model.text().empty()) model = cost_model_for(sibling.gpu, chooser_.user_, chooser_.shipped_);
    }
    return model;
  }

  Chooser& chooser_;
  const Problem& problem_;
  const Target& target_;
  std::string key_;
  std::string twin_key_;
  std::vector<Trial> own_trials_;
  std::vector<Trial> twins_trials_;
};

Chooser::Chooser(Target target, const std::filesystem::path& user_database, ShippedResults shipped)
    : target_(std::move(target)), user_(user_database, Database::Access::write, warn), shipped_(shipped) {}

Choice Chooser::choose(const Problem& problem) { return Deliberation(*this, problem, target_).choice(); }

CompiledChoices Chooser::choose_and_compile(std::span<const Problem* const> problems, const Compiler& compiler,
                                            const std::function<bool(const Kernel&)>& is_loaded) {
  CompiledChoices compiled{std::vector<Choice>(problems.size()), BinarySet(compiler, target_)};
  auto& [choices, binaries, additions] = compiled;
  std::set<std::string> new_keys;
  std::vector<bool> is_settled(problems.size());
  while (true) {
    for (size_t i = 0; i < problems.size(); ++i) {
      if (is_settled[i]) continue;
      choices[i] = choose_obtainable(*problems[i], compiler);
      for (const Step& step : choices[i].recipe.steps) {
        if (!is_loaded || !is_loaded(step.kernel)) binaries.need(step.kernel, user_);
      }
    }
    for (std::string& key : binaries.compile_missing()) new_keys.insert(std::move(key));
    const size_t known = spills_.size();
    for (size_t i = 0; i < problems.size(); ++i) {
      is_settled[i] = is_settled[i] || !note_spills(*problems[i], choices[i], compiler, compiled);
    }
    if (spills_.size() == known) break;  // Any that still spill have no better rival.
  }
  for (const Choice& choice : choices) {
    for (const Step& step : choice.recipe.steps) {
      const std::string key = binaries.key_of(step.kernel);
      if (!new_keys.contains(key)) continue;
      const std::span<const std::byte> binary = binaries.binary(key);
      additions.cubins.try_emplace(key, binary.begin(), binary.end());
    }
  }
  return compiled;
}

bool Chooser::note_spills(const Problem& problem, const Choice& choice, const Compiler& compiler,
                          CompiledChoices& compiled) {
  if (!avoids_spills() || choice.source != PlanSource::cost_model) return false;
  bool has_spilled = false;
  for (const Step& step : choice.recipe.steps) {
    const auto found = compiled.binaries.all().find(compiled.binaries.key_of(step.kernel));
    if (found == compiled.binaries.all().end() || found->second.binary.empty() || found->second.flaw.empty()) continue;
    const std::string hash = source_hash(step.kernel.source);
    spills_.emplace(problem.key(), hash);
    has_spilled = true;
    compiled.additions.trials.push_back({.gpu = target_.gpu,
                                         .problem = problem.key(),
                                         .family = std::string(choice.candidate.family),
                                         .tiling = choice.candidate.tiling.text(),
                                         .kernel = hash,
                                         .outcome = Outcome::rejected,
                                         .detail = found->second.flaw,
                                         .software = compiler.version()});
  }
  return has_spilled;
}

Choice Chooser::choose_obtainable(const Problem& problem, const Compiler& compiler) {
  const Deliberation own(*this, problem, target_);
  const auto is_ready = [&](const Recipe& recipe) {
    return own.may_run(recipe) && std::ranges::all_of(recipe.steps, [&](const Step& step) {
             return stored_binary(step.kernel, compiler, target_, user_).has_value();
           });
  };
  Choice best = own.choice();
  if (can_compile(compiler) || is_ready(best.recipe)) return best;

  for (const Target& sibling : target_.siblings()) {
    Choice theirs = Deliberation(*this, problem, sibling).choice();
    if (!is_ready(theirs.recipe)) continue;
    // It is right on any number of multiprocessors, but faster if the same kernels get a grid that suits this GPU.
    if (const auto here = problem.find(theirs.candidate.family, theirs.candidate.tiling.text(), target_)) {
      if (Recipe recipe = problem.recipe(*here, target_); is_ready(recipe)) theirs.recipe = std::move(recipe);
    }
    const bool is_own_winner = theirs.source != PlanSource::cost_model && theirs.source != PlanSource::sibling;
    if (is_own_winner && sibling.gpu != target_.gpu) {
      theirs.source = PlanSource::sibling;
      theirs.sibling = sibling.gpu;
    }
    return theirs;
  }
  return best;  // Compiling it says what is wrong.
}

std::vector<std::string> BinarySet::compile_missing() {
  const std::map<std::string, Kernel> kernels = std::exchange(missing_, {});
  std::vector<std::string> keys;
  for (const auto& [key, kernel] : kernels) {
    require_compiling_allowed(kernel);
    keys.push_back(key);
    binaries_.emplace(key, Compiled{});
  }
  parallel_for(std::ssize(keys),
               [&](int64_t i) { binaries_.at(keys[i]) = compiler_.try_compile(kernels.at(keys[i]), target_); });
  return keys;
}

std::span<const std::byte> BinarySet::binary(const std::string& key) const {
  const Compiled& compiled = binaries_.at(key);
  if (compiled.binary.empty()) throw Error(compiled.flaw);
  return compiled.binary;
}

}  // namespace nmgen
