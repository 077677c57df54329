#include "tools/cli/tune.hpp"

#include <algorithm>
#include <set>

#include "generator/compiler_processes.hpp"
#include "generator/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda_device.hpp"
#include "runtime/gpus.hpp"
#include "support/errors.hpp"
#include "tools/cli/compile.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/progress_bar.hpp"
#include "tools/cli/quantities.hpp"
#include "tools/cli/table.hpp"
#include "tuner/attention_workload.hpp"
#include "tuner/learning.hpp"
#include "tuner/linear_jobs.hpp"

namespace nmgen {
namespace {

using Clock = std::chrono::steady_clock;

/// Long enough for the slowest candidate that the search tries, and for checking its largest result.
constexpr std::chrono::seconds patience(30);

/// Many tuners may be queueing for one database.
constexpr std::chrono::seconds lock_patience(60);

/// Jobs, and what each is called.
struct Agenda {
  std::vector<Job> jobs;
  std::vector<std::string> labels;
};

Agenda layers_agenda(const ProblemOptions& options, std::span<const LayerKind> layers, Device& device) {
  Agenda agenda;
  const LinearJobs maker(device);
  std::set<std::string> keys;  // Layers that differ only in their activation share a winner.
  for (const LayerKind& layer : layers) {
    for (const int m : options.buckets()) {
      const LinearProblem problem = options.problem(layer, m);
      if (!keys.insert(problem.key()).second) continue;
      agenda.jobs.push_back(maker.job(layer.info, problem));
      agenda.labels.push_back(fmt::format("{}, m={}", weight_text(layer.info, problem.gated), m));
    }
  }
  return agenda;
}

/// The jobs must not outlast `chosen` or `dispatcher`.
Agenda graph_agenda(const GraphProblems& chosen, Dispatcher& dispatcher) {
  const std::shared_ptr graph = upload_graph(dispatcher, chosen.graph);
  Agenda agenda;
  for (const AttentionProblem& problem : chosen.problems) {
    const auto make_workload = [&, graph] {
      return std::make_unique<AttentionWorkload>(dispatcher.device(), *graph, chosen.graph, problem,
                                                 random_attention_inputs(chosen.graph, problem.options));
    };
    agenda.jobs.push_back({std::make_shared<AttentionProblem>(problem), make_workload});
    agenda.labels.push_back(attention_text(problem));
  }
  return agenda;
}

/// Returns a table of the winners.
std::string work_through(const Agenda& agenda, const Shard& shard, Search& search) {
  const std::span<const std::string> labels = shard.part_of<std::string>(agenda.labels);
  ProgressBar bar;
  const auto winners = search.tune_all(shard.part_of<Job>(agenda.jobs), [&](size_t index) {
    bar.update("tuning", static_cast<int64_t>(index), std::ssize(labels), labels[index]);
  });
  Table table({{"problem"}, {"µs", Table::Align::right}, {"family"}, {"tiling"}});
  for (size_t i = 0; const std::optional<Trial>& winner : winners) {
    const std::string& label = labels[i++];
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
void tune_supervised(const TuneOptions& options, std::span<const LayerKind> layers,
                     const std::function<void(const std::string&)>& report) {
  SearchOptions searching{options.max_trials};
  if (options.budget_seconds > 0) {
    searching.is_out_of_time = [&, start = Clock::now()] {
      return std::chrono::duration<double>(Clock::now() - start).count() > options.budget_seconds;
    };
  }
  std::optional<GraphProblems> graph;
  if (layers.empty()) graph = options.problems.graph_problems();
  const std::filesystem::path path = required_database_path(options.problems.database);
  const auto work = [&](const Announce& announce) {
    const CompilerProcesses compiler(local_compiler());  // Before the context, which makes a fork slow.
    const Context context(gpu_of(options.shard));
    Device& device = current_device();
    Database database(path, Database::Access::write, lock_patience);
    Dispatcher dispatcher(device, path);
    searching.announce = announce;
    searching.compiler = &compiler;
    Search search(device, database, searching);
    const std::string winners =
        work_through(graph ? graph_agenda(*graph, dispatcher) : layers_agenda(options.problems, layers, device),
                     options.shard, search);
    const std::string lesson = graph ? "" : lesson_text(learn_cost_weights(database, device.target()));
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
  const auto layers = options.problems.is_graph() ? std::vector<LayerKind>{} : options.problems.distinct_layers();
  tune_supervised(options, layers, [](const std::string& winners) { fmt::print("{}", winners); });
}

void tune_quietly(const TuneOptions& options, std::span<const LayerKind> layers) {
  tune_supervised(options, layers, [](const std::string& /*winners*/) {});
}

}  // namespace nmgen
