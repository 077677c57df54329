#include "tuner/shortlist.hpp"

#include <algorithm>
#include <set>

namespace nmgen {
namespace {

/// The families' estimates are rough, but not this rough, and the slowest candidates can take seconds a launch.
constexpr double hopeless_cost_ratio = 3;

/// Estimates compare one family's candidates better than they compare families. So others that come this close get
/// one trial for every few of the favourite's.
constexpr double rival_cost_ratio = 1.5;
constexpr size_t trials_per_rival = 3;

/// Failed trials are the most telling, and then verified ones.
int weight_of(Outcome outcome) { return outcome == Outcome::timed ? 0 : outcome == Outcome::verified ? 1 : 2; }

std::vector<Candidate> hopeful_candidates(const Problem& problem, const Target& target) {
  std::vector<Candidate> candidates = problem.candidates(target);
  const double limit = hopeless_cost_ratio * candidates.front().cost.microseconds();
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.cost.microseconds() > limit; });
  return candidates;
}

std::vector<Candidate> rivals_among(std::vector<Candidate> candidates) {
  const Candidate favourite = candidates.front();
  const double limit = rival_cost_ratio * favourite.cost.microseconds();
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return candidate.family == favourite.family || candidate.cost.microseconds() > limit;
  });
  return candidates;
}

const Candidate* named_by(const Trial& trial, std::span<const Candidate> candidates) {
  const auto found = std::ranges::find_if(candidates, [&](const Candidate& candidate) {
    return candidate.family == trial.family && candidate.tiling.text() == trial.tiling;
  });
  return found == candidates.end() ? nullptr : &*found;
}

/// Collects entries, each candidate's once.
class Shortlist {
 public:
  Shortlist(const Device& device, const Problem& problem, std::vector<Trial> earlier, std::set<std::string> shared)
      : device_(device), problem_(problem), earlier_(std::move(earlier)), shared_kernels_(std::move(shared)) {}

  bool has_room(int count) const {
    return std::ssize(entries) < count || (count > 0 && std::ranges::all_of(entries, &Entry::has_failed));
  }

  void add(const Candidate& candidate, int count) {
    if (has_room(count) && !has(candidate)) keep(entry_for(candidate));
  }

  void add_if_shared(const Candidate& candidate, int count) {
    if (entry_for(candidate).is_shared) add(candidate, count);
  }

  void add_tried() {
    for (const Trial& trial : earlier_) {
      const std::optional<Candidate> candidate = problem_.find(trial.family, trial.tiling, device_.target());
      if (!candidate || has(*candidate)) continue;
      if (Entry entry = entry_for(*candidate); entry.is_tried) keep(std::move(entry));
    }
  }

  std::vector<Entry> entries;

 private:
  bool has(const Candidate& candidate) const {
    return names_.contains({std::string(candidate.family), candidate.tiling.text()});
  }

  void keep(Entry entry) {
    names_.emplace(entry.trial.family, entry.trial.tiling);
    entries.push_back(std::move(entry));
  }

  Entry entry_for(const Candidate& candidate) const {
    Entry entry{problem_.recipe(candidate, device_.target())};
    entry.trial = {.gpu = device_.target().gpu,
                   .problem = problem_.key(),
                   .family = std::string(candidate.family),
                   .tiling = candidate.tiling.text(),
                   .kernel = entry.recipe.fingerprint,
                   .software = software_};
    entry.is_shared = shared_kernels_.contains(entry.trial.kernel);
    for (const Trial& trial : earlier_) {
      if (trial.tiling != entry.trial.tiling || trial.kernel != entry.trial.kernel) continue;
      if (trial.outcome == Outcome::rejected && trial.software != software_) continue;  // It may compile now.
      if (entry.heat_microseconds == 0 || trial.outcome == Outcome::timed) entry.heat_microseconds = trial.microseconds;
      if (!entry.is_tried || weight_of(trial.outcome) > weight_of(entry.trial.outcome)) entry.trial = trial;
      entry.is_tried = true;
    }
    return entry;
  }

  const Device& device_;
  const Problem& problem_;
  std::string software_ = device_.software();
  std::vector<Trial> earlier_;
  std::set<std::string> shared_kernels_;
  std::set<std::pair<std::string, std::string>> names_;
};

}  // namespace

std::vector<Entry> Shortlister::entries(const Problem& problem, std::span<const std::string> neighbours,
                                        int count) const {
  const std::string& gpu = device.target().gpu;
  std::vector<Trial> neighbours_winners;
  std::set<std::string> shared_kernels;
  for (const std::string& key : neighbours) {
    const std::vector<Trial> contenders = database.contenders(gpu, key);
    if (contenders.empty()) continue;
    neighbours_winners.push_back(contenders.front());
    shared_kernels.insert(contenders.front().kernel);
  }
  Shortlist list(device, problem, database.trials(gpu, problem.key()), std::move(shared_kernels));
  list.add_tried();
  if (!list.has_room(count)) return std::move(list.entries);

  const std::vector<Candidate> estimated = hopeful_candidates(problem, device.target());
  const std::vector<Candidate> learnt = model.ordered(estimated, std::max(32, 2 * count));
  const auto add_shipped = [&](const std::string& key) {
    for (const Trial& trial : shipped.trials(gpu, key)) {
      if (const Candidate* candidate = named_by(trial, estimated)) list.add(*candidate, count);
    }
  };
  add_shipped(problem.key());
  if (problem.twin_key() != problem.key()) add_shipped(problem.twin_key());
  list.add(learnt.front(), count);
  for (const Trial& trial : neighbours_winners) {
    if (const Candidate* candidate = named_by(trial, estimated)) list.add_if_shared(*candidate, count);
  }
  const std::vector<Candidate> rivals = rivals_among(estimated);
  // The two orders take turns, so that weights which were learnt from unlike problems cannot hide a good candidate.
  for (size_t i = 0, rival = 0; i < estimated.size(); ++i) {
    list.add(learnt[i], count);
    list.add(estimated[i], count);
    if ((i + 1) % trials_per_rival == 0 && rival < rivals.size()) list.add(rivals[rival++], count);
  }
  return std::move(list.entries);
}

}  // namespace nmgen
