#include "tuner/search.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "generator/compiler/compiler.hpp"
#include "runtime/chooser.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

using Urgency = CompileQueue::Urgency;

constexpr size_t finalist_count = 4;
constexpr double heat_lap_microseconds = 400;
constexpr int heat_laps = 3;
constexpr double final_lap_microseconds = 1500;
constexpr int final_laps = 7;

// Each is a ratio to the fastest time.
constexpr double clear_loser_ratio = 1.25;
constexpr double sharing_ratio = 1.02;
constexpr double sharing_heat_ratio = 1.05;  // Heats are noisier than finals.

/// Of those that have not failed, the fastest few, and any shared kernel that is close behind.
std::vector<Entry*> finalists_of(std::vector<Entry>& entries) {
  std::vector<Entry*> ranking;
  for (Entry& entry : entries) {
    if (entry.is_tried && !entry.has_failed()) ranking.push_back(&entry);
  }
  std::ranges::stable_sort(ranking, {}, &Entry::heat_microseconds);
  std::vector<Entry*> finalists;
  for (Entry* entry : ranking) {
    const bool is_close = entry->heat_microseconds < sharing_heat_ratio * ranking.front()->heat_microseconds;
    if (finalists.size() < finalist_count || (entry->is_shared && is_close)) finalists.push_back(entry);
  }
  return finalists;
}

/// The fastest that is verified, which is what the runtime takes.
const Entry* winner_of(std::span<const Entry> entries) {
  const Entry* winner = nullptr;
  for (const Entry& entry : entries) {
    if (entry.trial.outcome != Outcome::verified) continue;
    if (winner == nullptr || entry.trial.microseconds < winner->trial.microseconds) winner = &entry;
  }
  return winner;
}

/// The trials that each pass over the problems goes up to.
std::vector<int> passes(const SearchOptions& options) {
  std::vector<int> counts;
  for (int count = 2; options.is_out_of_time && count < options.max_trials; count *= 4) counts.push_back(count);
  counts.push_back(options.max_trials);
  return counts;
}

}  // namespace

Search::Search(Device& device, Database& database, SearchOptions options)
    : device_(device),
      database_(database),
      options_(std::move(options)),
      shortlister_{device, database, options_.shipped, cost_model_for(device.target().gpu, database, options_.shipped)},
      binaries_(options_.compiler ? *options_.compiler : device.compiler(), device.target(), database) {}

std::optional<Trial> Search::settled(const Problem& problem) {
  std::vector<Entry> entries = shortlister_.entries(problem, {}, options_.max_trials);
  return settled(entries);
}

Trial Search::tune(const Workload& workload) {
  std::optional<Trial> winner = tune(workload, {}, options_.max_trials);
  if (!winner) fail("the time ran out before {} was tuned", workload.problem().key());
  return *std::move(winner);
}

std::vector<std::optional<Trial>> Search::tune_all(std::span<const Job> jobs,
                                                   const std::function<void(size_t)>& on_start) {
  // Enough to keep the cores busy through several layers' largest batches, which take long to time and little to
  // compile.
  constexpr size_t jobs_ahead = 100;
  std::vector<std::optional<Trial>> winners(jobs.size());
  for (const int count : passes(options_)) {
    const auto entries_of = [&](const Job& job) { return shortlister_.entries(*job.problem, job.neighbours, count); };
    for (size_t i = 0, requested = 0; i < jobs.size() && !is_out_of_time(); ++i) {
      on_start(i);
      while (requested < std::min(jobs.size(), i + jobs_ahead)) {
        compile_ahead(entries_of(jobs[requested++]), Urgency::later);
      }
      std::vector<Entry> entries = entries_of(jobs[i]);  // Afresh, since its neighbour has a winner by now.
      std::optional<Trial> winner = settled(entries);
      if (!winner) winner = tune(*jobs[i].make_workload(), jobs[i].neighbours, count);
      if (winner) winners[i] = std::move(winner);
    }
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (winners[i]) continue;
    const std::vector<Entry> tried = shortlister_.entries(*jobs[i].problem, {}, 0);
    if (const Entry* earlier = winner_of(tried)) winners[i] = earlier->trial;
  }
  return winners;
}

void Search::compile_ahead(std::span<const Entry> entries, Urgency urgency) {
  const Entry* winner = winner_of(entries);
  for (const Entry& entry : entries) {
    if (entry.is_tried && &entry != winner) continue;
    for (const Step& step : entry.recipe.steps) binaries_.request(step.kernel, urgency);
  }
}

std::optional<Trial> Search::settled(std::vector<Entry>& entries) {
  if (!std::ranges::all_of(entries, &Entry::is_tried)) return std::nullopt;
  const Entry* winner = winner_of(entries);
  if (winner == nullptr) return std::nullopt;
  // An earlier winner that is no longer a finalist shows that a later search was cut short.
  const auto is_verified = [](const Entry* entry) { return entry->trial.outcome == Outcome::verified; };
  if (std::ranges::none_of(finalists_of(entries), is_verified)) return std::nullopt;
  store_cubins(*winner);  // They differ with the problem's variant, and with the compiler.
  return winner->trial;
}

/// Nothing if the time ran out.
std::optional<Trial> Search::tune(const Workload& workload, std::span<const std::string> neighbours, int count) {
  std::vector<Entry> entries = shortlister_.entries(workload.problem(), neighbours, count);
  while (!std::ranges::all_of(entries, &Entry::has_failed)) {
    if (!hold_heats(workload, entries)) return std::nullopt;
    for (auto finalists = finalists_of(entries); !finalists.empty(); finalists = finalists_of(entries)) {
      if (auto winner = hold_final(workload, finalists)) return winner;
    }
    entries = shortlister_.entries(workload.problem(), neighbours, count);
  }
  const Trial& first = entries.front().trial;
  fail("no candidate for {} is right; the first, {} {}, failed: {}", first.problem, first.family, first.tiling,
       first.detail);
}

/// Returns whether there was time for all.
bool Search::hold_heats(const Workload& workload, std::vector<Entry>& entries) {
  // All are compiled before the first is timed: a GPU that has rested runs faster, which would favour some.
  compile_ahead(entries, Urgency::now);
  for (const Entry& entry : entries) {
    if (entry.is_tried) continue;
    if (is_out_of_time()) return false;
    for (const Step& step : entry.recipe.steps) binaries_.await(step.kernel);
  }

  // Trials are stored a few at a time: a crash then loses little, and the disk is not awaited for each.
  constexpr size_t trials_per_write = 8;
  std::vector<Trial> unwritten;
  double fastest = std::numeric_limits<double>::infinity();
  for (Entry& entry : entries) {
    if (!entry.is_tried) {
      if (is_out_of_time()) break;
      time_once(workload, entry, fastest);
      unwritten.push_back(entry.trial);
    }
    if (!entry.has_failed()) fastest = std::min(fastest, entry.heat_microseconds);
    if (unwritten.size() == trials_per_write) database_.add_trials(std::exchange(unwritten, {}));
  }
  database_.add_trials(unwritten);
  return std::ranges::all_of(entries, &Entry::is_tried);
}

void Search::time_once(const Workload& workload, Entry& entry, double fastest_so_far) {
  entry.is_tried = true;
  entry.trial.outcome = Outcome::rejected;
  for (const Step& step : entry.recipe.steps) {
    const Compiled& compiled = binaries_.await(step.kernel);
    if (compiled.binary.empty()) entry.trial.detail += compiled.flaw;
  }
  if (!entry.trial.detail.empty()) return;

  options_.announce(&entry.trial);
  try {
    const Plan plan = load(entry);
    Stopwatch stopwatch(device_, workload.contestant(plan), heat_lap_microseconds, spacer());
    stopwatch.lap();
    const bool is_clear_loser = stopwatch.fastest_microseconds() > clear_loser_ratio * fastest_so_far;
    for (int lap = 1; lap < heat_laps && !is_clear_loser; ++lap) stopwatch.lap();
    entry.heat_microseconds = is_clear_loser ? stopwatch.fastest_microseconds() : stopwatch.median_microseconds();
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
std::optional<Trial> Search::hold_final(const Workload& workload, std::span<Entry* const> finalists) {
  for (const Entry* entry : finalists) {
    for (const Step& step : entry->recipe.steps) binaries_.request(step.kernel, Urgency::now);
  }
  std::vector<Plan> plans;
  plans.reserve(finalists.size());
  for (const Entry* entry : finalists) plans.push_back(load(*entry));

  std::vector<Stopwatch> stopwatches;
  for (int lap = 0; lap < final_laps; ++lap) {
    for (size_t i = 0; i < finalists.size(); ++i) {
      options_.announce(&finalists[i]->trial);
      if (lap == 0) stopwatches.emplace_back(device_, workload.contestant(plans[i]), final_lap_microseconds, spacer());
      stopwatches[i].lap();
    }
  }
  std::vector<size_t> order(finalists.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) {
    return stopwatches[i].median_microseconds() / (finalists[i]->is_shared ? sharing_ratio : 1);
  });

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

const Spacer* Search::spacer() {
  if (!spacer_) spacer_.emplace(device_);
  return &*spacer_;
}

void Search::store_cubins(const Entry& entry) {
  Contents missing;
  for (const Step& step : entry.recipe.steps) {
    const std::string key = binary_key(step.kernel, device_.compiler(), device_.target());
    if (!database_.cubin(key)) missing.cubins[key] = binary_of(step.kernel);
  }
  if (!missing.cubins.empty()) database_.add(missing);
}

const std::vector<std::byte>& Search::binary_of(const Kernel& kernel) {
  const Compiled& compiled = binaries_.await(kernel);
  if (compiled.binary.empty()) throw Error(compiled.flaw);
  return compiled.binary;
}

Plan Search::load(const Entry& entry) {
  return {device_, entry.recipe, [&](const Kernel& kernel) -> std::shared_ptr<const Function> {
            return device_.load(kernel, binary_of(kernel));
          }};
}

}  // namespace nmgen
