#include "tools/cli/tune.hpp"

#include <algorithm>

#include <malloc.h>

#include "generator/compiler/installed_nvrtc.hpp"
#include "generator/compiler/processes.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "support/errors.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/learning.hpp"

namespace nmgen {
namespace {

/// Each check and each compilation frees much memory, whose pages the next would have to fault in again.
void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

using Clock = std::chrono::steady_clock;

/// Long enough for the slowest candidate that the search tries, and for checking its largest result.
constexpr std::chrono::seconds patience(30);

/// Many tuners may be queueing for one database.
constexpr std::chrono::seconds lock_patience(60);

/// Returns a table of the winners.
std::string work_through(std::span<const Job> jobs, Search& search) {
  ProgressBar bar;
  const auto winners = search.tune_all(jobs, [&](size_t index) {
    bar.update("tuning", static_cast<int64_t>(index), std::ssize(jobs), jobs[index].label);
  });
  Table table({{"problem"}, {"µs", right}, {"family"}, {"tiling"}});
  for (size_t i = 0; const std::optional<Trial>& winner : winners) {
    const std::string& label = jobs[i++].label;
    if (winner) table.add_row({label, fmt::format("{:.2f}", winner->microseconds), winner->family, winner->tiling});
  }
  if (const int64_t untuned = std::ranges::count(winners, std::optional<Trial>()); untuned > 0) {
    warn(fmt::format("--budget left {} untuned; tune again to go on", counted(untuned, "problem")));
  }
  return table.text();
}

std::string lesson_text(const std::optional<Lesson>& lesson) {
  if (!lesson) return {};
  return fmt::format(
      "Cost weights from {} of {} are {}: on shapes left out of the fit they choose {:.1f}% slower than the best, "
      "against {:.1f}% without them.\n",
      counted(lesson->trials, "trial"), counted(lesson->shapes, "shape"), lesson->is_kept() ? "stored" : "not used",
      100 * lesson->learnt_regret, 100 * lesson->estimated_regret);
}

/// A launcher may show each process all of a machine's GPUs, or only its own.
int gpu_of(const Shard& shard) { return shard.local_rank == 0 ? 0 : shard.local_rank % std::ssize(list_gpus()); }

/// Searches in a child process, which gives its winners to `report`.
void tune_supervised(const TuneOptions& options, const Subject& subject,
                     const std::function<void(const std::string&)>& report) {
  SearchOptions searching{options.max_trials};
  if (options.budget_seconds > 0) {
    searching.is_out_of_time = [&, start = Clock::now()] {
      return std::chrono::duration<double>(Clock::now() - start).count() > options.budget_seconds;
    };
  }
  const std::filesystem::path path = required_database_path(options.problems.database);
  const auto work = [&](const Announce& announce) {
    const int gpu = gpu_of(options.shard);
    const InstalledNvrtc installed(driver_version().major, list_gpus().at(gpu).target.arch);
    installed.library();  // Or its failure would be blamed on each kernel.
    keep_freed_memory();
    const CompilerProcesses compiler(installed);  // Before the context, which makes a fork slow.
    const Context context(gpu);
    Device& device = current_device();
    Database database(path, Database::Access::write, lock_patience);
    Dispatcher dispatcher(device, path);
    searching.announce = announce;
    searching.compiler = &compiler;
    Search search(device, database, searching);
    const std::vector<Job> jobs = subject.jobs(dispatcher);
    const std::string winners = work_through(options.shard.part_of<Job>(jobs), search);
    const std::string lesson = lesson_text(learn_cost_weights(database, device.target()));
    report(fmt::format("{}\nThe winners for {} are in {}.\n{}", winners, device.target().gpu, path.string(), lesson));
  };
  const auto record_crash = [&](const Trial& trial) {
    warn(fmt::format("{} {} failed on {}: {}", trial.family, trial.tiling, trial.problem, trial.detail));
    Database(path, Database::Access::write, lock_patience).add_trials({&trial, 1});
  };
  supervise(work, record_crash, patience);
}

}  // namespace

void run_tune(const TuneOptions& options) {
  tune_supervised(options, *subject_of(options.problems),
                  [](const std::string& winners) { fmt::print("{}", winners); });
}

void run_bench(const BenchOptions& options) {
  ProblemOptions problems = options.problems;
  if (problems.batches.empty()) problems.batches = {1, 16, 256};
  const std::unique_ptr<Subject> subject = subject_of(problems);
  if (options.tune) tune_supervised({problems, options.max_trials}, *subject, [](const std::string& /*winners*/) {});

  const Context context;
  Dispatcher dispatcher(current_device(), checked_database_path(problems.database));
  const std::string report = subject->bench(dispatcher, options);
  ProgressBar::clear();
  fmt::print("{}", report);
}

}  // namespace nmgen
