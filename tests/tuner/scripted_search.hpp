#pragma once

#include "tests/support/small_layer.hpp"
#include "tuner/linear/workload.hpp"

namespace nmgen {

/// Later candidates are scripted to be faster, so that the cost model's order is exactly wrong.
struct ScriptedSearch : SmallLayer {
  static constexpr int trials = 6;

  ScriptedSearch() {
    const Database empty(folder / "empty.db", Database::Access::write);
    candidates.clear();  // For the order in which they are tried.
    for (const Entry& entry : Shortlister{device, empty, {}, {}}.entries(problem, {}, 24)) {
      candidates.push_back(problem.find(entry.trial.family, entry.trial.tiling, device.target()).value());
      sources.push_back(entry.recipe.steps.back().kernel.source);
    }
    device.scripted_time = [this](const Kernel& kernel) {
      // Other problems' kernels get times that differ too, since a tie may go either way.
      const int index = index_of(kernel);
      return index >= 0 ? 1000.0 - 10 * index : 1000.0 + std::hash<std::string>()(kernel.source) % 1000;
    };
  }

  int index_of(const Kernel& kernel) const {
    const auto found = std::ranges::find(sources, kernel.source);
    return found == sources.end() ? -1 : static_cast<int>(found - sources.begin());
  }

  /// Puts `statement` at the end of the kernel of one candidate.
  void plant(int index, const std::string& statement) {
    device.tamper = [source = sources[index], statement](const Kernel&, std::string_view name, std::string text) {
      return name.empty() && text == source ? text.insert(text.rfind('}'), statement) : text;
    };
  }

  /// With no shipped results, whose cost weights would change the order.
  Search search(
      Database& database, int max_trials, const Announce& announce = [](const Trial*) {}) {
    return {device, database, {.max_trials = max_trials, .announce = announce, .shipped = {}}};
  }

  Trial tune(const Announce& announce = [](const Trial*) {}) {
    Database database(user, Database::Access::write);
    return search(database, trials, announce).tune(workload);
  }

  Job job(int m = 4) { return LinearJobs(device).job(operands.spec, m); }

  std::vector<std::optional<Trial>> tune_all(SearchOptions options, const std::vector<Job>& jobs) {
    options.shipped = ShippedResults(shipped);
    Database database(user, Database::Access::write, std::chrono::minutes(1));
    return Search(device, database, std::move(options)).tune_all(jobs, [](size_t) {});
  }

  std::vector<Trial> stored(Outcome outcome) const {
    auto found = Database(user, Database::Access::read).trials(device.target().gpu, problem.key());
    std::erase_if(found, [&](const Trial& trial) { return trial.outcome != outcome; });
    return found;
  }

  std::string tiling(int index) const { return candidates[index].tiling.text(); }

  std::vector<std::string> sources;  ///< Of the first candidates' products.
};

}  // namespace nmgen
