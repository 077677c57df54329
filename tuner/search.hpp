#pragma once

#include "tuner/compile_queue.hpp"
#include "tuner/shortlist.hpp"
#include "tuner/supervisor.hpp"
#include "tuner/workload.hpp"

namespace nmgen {

struct SearchOptions {
  int max_trials = 14;  ///< For each problem. The cost model says which.
  Announce announce = [](const Trial*) {};

  /// If set, `tune_all` stops soon after this says so. It then goes through the problems several times, with more
  /// trials each time, so that few are left with none.
  std::function<bool()> is_out_of_time;

  ShippedResults shipped = ShippedResults::built_in();  ///< Their best candidates on any GPU are tried first.

  const Compiler* compiler = nullptr;  ///< If set, it stands in for the device's own, and must give the same binaries.
};

struct Job {
  std::shared_ptr<const Problem> problem;
  std::function<std::unique_ptr<Workload>()> make_workload;  ///< Called only if there is something to time.

  /// The keys of problems whose winner's kernel this one takes too, if it is less than 2% slower than the fastest.
  std::vector<std::string> neighbours;

  std::string label;  ///< For people.
};

/// Finds the fastest candidate that gives the right answer. All that it learns goes to the database, and what is there
/// already is not tried again.
class Search {
 public:
  Search(Device& device, Database& database, SearchOptions options = {});

  /// The winner, if the database shows that nothing is left to try. Either way a winner's cubins are stored.
  std::optional<Trial> settled(const Problem& problem);

  /// Returns the winner. Throws if no candidate is right.
  Trial tune(const Workload& workload);

  /// The same for each job, whose index goes to `on_start`. Later jobs compile while earlier ones are timed. A job that
  /// there was no time for has no winner.
  std::vector<std::optional<Trial>> tune_all(std::span<const Job> jobs, const std::function<void(size_t)>& on_start);

 private:
  void compile_ahead(std::span<const Entry> entries, CompileQueue::Urgency urgency);
  std::optional<Trial> settled(std::vector<Entry>& entries);
  std::optional<Trial> tune(const Workload& workload, std::span<const std::string> neighbours, int count);
  bool hold_heats(const Workload& workload, std::vector<Entry>& entries);
  void time_once(const Workload& workload, Entry& entry, double fastest_so_far);
  std::optional<Trial> hold_final(const Workload& workload, std::span<Entry* const> finalists);
  const Spacer* spacer();
  void store_cubins(const Entry& entry);
  const std::vector<std::byte>& binary_of(const Kernel& kernel);
  Plan load(const Entry& entry);
  bool is_out_of_time() const { return options_.is_out_of_time && options_.is_out_of_time(); }

  Device& device_;
  Database& database_;
  SearchOptions options_;
  Shortlister shortlister_;
  CompileQueue binaries_;         ///< Kept from one problem to the next, since neighbouring buckets share kernels.
  std::optional<Spacer> spacer_;  ///< A search that is settled already never needs it.
};

}  // namespace nmgen
