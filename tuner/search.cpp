#include "tuner/search.hpp"

#include <algorithm>
#include <numeric>

namespace nmgen {
namespace {

/// The cost model is rough, but not this rough, and the slowest candidates can take seconds a launch.
constexpr double hopeless_cost_ratio = 3;

constexpr size_t finalist_count = 4;
constexpr double heat_lap_microseconds = 400;
constexpr int heat_laps = 3;
constexpr double final_lap_microseconds = 1500;
constexpr int final_laps = 7;

/// Failed trials are the most telling, and then verified ones.
int weight_of(Outcome outcome) { return outcome == Outcome::timed ? 0 : outcome == Outcome::verified ? 1 : 2; }

bool is_failure(Outcome outcome) { return weight_of(outcome) == 2; }

}  // namespace

Search::Search(Device& device, Database& database, SearchOptions options)
    : device_(device),
      database_(database),
      options_(std::move(options)),
      binaries_(device.compiler(), device.target()) {}

std::vector<Search::Entry> Search::entries_for(const Problem& problem) const {
  const Target& target = device_.target();
  const std::vector<Candidate> candidates = problem.candidates(target);
  const std::vector<Trial> earlier = database_.trials(target.gpu, problem.key());
  std::vector<Entry> entries;
  for (const Candidate& candidate : candidates) {
    const bool is_hopeless = candidate.cost.microseconds() > hopeless_cost_ratio * candidates[0].cost.microseconds();
    if (is_hopeless || std::ssize(entries) == options_.max_trials) break;
    Entry& entry = entries.emplace_back(Entry{problem.recipe(candidate, target)});
    entry.trial = {.gpu = target.gpu,
                   .problem = problem.key(),
                   .family = std::string(candidate.family),
                   .tiling = candidate.tiling.text(),
                   .kernel = entry.recipe.fingerprint,
                   .software = device_.software()};
    for (const Trial& trial : earlier) {
      if (trial.tiling != entry.trial.tiling || trial.kernel != entry.trial.kernel) continue;
      if (trial.outcome == Outcome::rejected && trial.software != device_.software()) continue;  // It may compile now.
      if (trial.outcome == Outcome::timed) entry.heat_microseconds = trial.microseconds;
      if (!entry.is_tried || weight_of(trial.outcome) > weight_of(entry.trial.outcome)) entry.trial = trial;
      entry.is_tried = true;
    }
  }
  return entries;
}

std::vector<Search::Entry*> Search::ranked(std::vector<Entry>& entries) {
  std::vector<Entry*> ranking;
  for (Entry& entry : entries) {
    if (!is_failure(entry.trial.outcome)) ranking.push_back(&entry);
  }
  std::ranges::stable_sort(ranking, {}, &Entry::heat_microseconds);
  return ranking;
}

std::optional<Trial> Search::settled(const Problem& problem) {
  std::vector<Entry> entries = entries_for(problem);
  if (!std::ranges::all_of(entries, &Entry::is_tried)) return std::nullopt;
  // An earlier winner that is no longer a finalist shows that a later search was cut short.
  std::vector<Entry*> finalists = ranked(entries);
  finalists.resize(std::min(finalists.size(), finalist_count));
  std::erase_if(finalists, [](const Entry* entry) { return entry->trial.outcome != Outcome::verified; });
  if (finalists.empty()) return std::nullopt;
  const Entry& winner = *std::ranges::min(finalists, {}, [](const Entry* entry) { return entry->trial.microseconds; });
  store_cubins(winner);  // They differ with the problem's variant, and with the compiler.
  return winner.trial;
}

void Search::store_cubins(const Entry& entry) {
  binaries_.need(entry.recipe, database_);
  binaries_.compile_missing();
  for (const Step& step : entry.recipe.steps) {
    const std::string key = binaries_.key_of(step.kernel);
    if (!database_.cubin(key)) database_.add_cubin(key, binaries_.binary(key));
  }
}

Trial Search::tune(const Workload& workload) {
  std::vector<Entry> entries = entries_for(workload.problem());
  for (const Entry& entry : entries) {
    if (!entry.is_tried) binaries_.need(entry.recipe, database_);
  }
  binaries_.compile_missing();

  // Trials are stored a few at a time: a crash then loses little, and the disk is not awaited for each.
  constexpr size_t trials_per_write = 8;
  std::vector<Trial> unwritten;
  for (Entry& entry : entries) {
    if (!entry.is_tried) {
      time_once(workload, entry);
      unwritten.push_back(entry.trial);
    }
    if (unwritten.size() == trials_per_write) database_.add_trials(std::exchange(unwritten, {}));
  }
  database_.add_trials(unwritten);

  std::vector<Entry*> ranking = ranked(entries);
  for (size_t first = 0; first < ranking.size(); first += finalist_count) {
    const auto finalists = std::span(ranking).subspan(first, std::min(finalist_count, ranking.size() - first));
    if (auto winner = hold_final(workload, finalists)) return *std::move(winner);
  }
  const Trial& likeliest = entries.front().trial;
  fail("no candidate for {} is right; the first, {} {}, failed: {}", likeliest.problem, likeliest.family,
       likeliest.tiling, likeliest.detail);
}

Plan Search::load(const Entry& entry) {
  return {device_, entry.recipe, [&](const Kernel& kernel) -> std::shared_ptr<const Function> {
            return device_.load(kernel, binaries_.binary(binaries_.key_of(kernel)));
          }};
}

void Search::time_once(const Workload& workload, Entry& entry) {
  entry.trial.outcome = Outcome::rejected;
  for (const Step& step : entry.recipe.steps) {
    if (!step.is_minor) entry.trial.detail += binaries_.flaw(step.kernel);
  }
  if (!entry.trial.detail.empty()) return;

  options_.announce(&entry.trial);
  try {
    const Plan plan = load(entry);
    Stopwatch stopwatch(device_, workload.contestant(plan), heat_lap_microseconds);
    for (int lap = 0; lap < heat_laps; ++lap) stopwatch.lap();
    entry.heat_microseconds = stopwatch.median_microseconds();
    entry.trial.microseconds = entry.heat_microseconds;
    entry.trial.outcome = Outcome::timed;
  } catch (const DeviceFault&) {
    throw;
  } catch (const Error& error) {
    entry.trial.detail = error.what();
  }
  options_.announce(nullptr);
}

/// Times the finalists again, in turn, and verifies them from the fastest down.
std::optional<Trial> Search::hold_final(const Workload& workload, std::span<Entry*> finalists) {
  for (const Entry* entry : finalists) binaries_.need(entry->recipe, database_);
  binaries_.compile_missing();
  std::vector<Plan> plans;
  for (const Entry* entry : finalists) plans.push_back(load(*entry));

  std::vector<Stopwatch> stopwatches;
  for (int lap = 0; lap < final_laps; ++lap) {
    for (size_t i = 0; i < finalists.size(); ++i) {
      options_.announce(&finalists[i]->trial);
      if (lap == 0) stopwatches.emplace_back(device_, workload.contestant(plans[i]), final_lap_microseconds);
      stopwatches[i].lap();
    }
  }
  std::vector<size_t> order(finalists.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return stopwatches[i].median_microseconds(); });

  for (const size_t i : order) {
    Trial& trial = finalists[i]->trial;
    options_.announce(&trial);
    trial.detail = workload.check(plans[i]).fault;
    options_.announce(nullptr);
    trial.outcome = trial.detail.empty() ? Outcome::verified : Outcome::wrong;
    trial.microseconds = stopwatches[i].median_microseconds();
    trial.software = device_.software();
    if (trial.outcome == Outcome::verified) store_cubins(*finalists[i]);
    database_.add_trials({&trial, 1});
    if (trial.outcome == Outcome::verified) return trial;
  }
  return std::nullopt;
}

}  // namespace nmgen
