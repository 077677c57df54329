#include "tools/cli/bench.hpp"

#include <algorithm>
#include <ctime>
#include <map>

#include "formats/weight/slicing.hpp"
#include "models/checkpoint/packed_reader.hpp"
#include "nmgen/device.hpp"
#include "reference/random_weight.hpp"
#include "runtime/cuda_device.hpp"
#include "support/errors.hpp"
#include "tools/cli/bench_graph.hpp"
#include "tools/cli/bench_report.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/progress_bar.hpp"

namespace nmgen {
namespace {

void require_right(const Verdict& verdict, std::string_view layer, int64_t m) {
  if (!verdict.fault.empty()) fail("{} gave a wrong result at m={}: {}", layer, m, verdict.fault);
}

/// It has a bias only if they all do.
PackedLayer joined(const PackedReader& model, std::span<const std::string> names) {
  std::vector<PackedWeight> weights;
  std::vector<std::byte> bias;
  for (const std::string& name : names) {
    const PackedLayer layer = model.layer(name);
    weights.push_back(layer.weight);
    bias.insert(bias.end(), layer.bias.bytes.begin(), layer.bias.bytes.end());
  }
  const std::optional<PackedWeight> whole = stack_weights(weights);
  if (!whole) fail("{} cannot run as one kernel with the layers that share its input; add --no-fuse", names.front());
  if (std::ssize(bias) != whole->info.n * size_of(whole->info.dtype)) bias.clear();
  return {*whole, SharedBytes::own(std::move(bias))};
}

/// Runs each layer of a packed model with its own weights and bias.
Verification verify_layers(const ProblemOptions& options, std::span<const LayerKind> kinds,
                           std::span<const int64_t> batches, Dispatcher& dispatcher) {
  const PackedReader model(options.model.path);
  ProgressBar bar;
  std::map<std::vector<std::string>, const LayerKind*> kind_of;  // A layer is in one kind for each pattern.
  for (const LayerKind& kind : kinds) {
    for (const std::vector<std::string>& names : kind.sources) kind_of.emplace(names, &kind);
  }
  Verification done;
  for (int64_t index = 0; const auto& [names, kind] : kind_of) {
    bar.update("verifying", index++, std::ssize(kind_of), names.front());
    done.layers += std::ssize(names);
    const LinearOperands operands(current_device(), options.layer(*kind, joined(model, names)), 0);
    for (const int64_t m : batches) {
      const LinearWorkload workload(operands, m);
      const Verdict verdict = workload.check(dispatcher.resolve(workload.problem()).plan);
      require_right(verdict, names.front(), m);
      done.largest_error = std::max(done.largest_error, verdict.relative_error);
    }
  }
  return done;
}

Timing timing_of(const Measurement& measured, const std::string& gpu, const Problem& problem, int64_t m,
                 const std::string& layer) {
  return {.gpu = gpu,
          .problem = problem.key(),
          .m = m,
          .taken = std::time(nullptr),
          .layer = layer,
          .nmgen = measured.whole_call,
          .floor = measured.floor,
          .cublas = measured.cublas.value_or(0),
          .cusparselt = measured.cusparselt.value_or(0)};
}

}  // namespace

void run_bench(const BenchOptions& options) {
  ProblemOptions problems = options.problems;
  if (problems.batches.empty()) problems.batches = {1, 16, 256};
  const std::vector<int64_t>& batches = problems.batches;
  const auto layers = problems.is_graph() ? std::vector<LayerKind>{} : problems.distinct_layers();
  if (options.tune) tune_quietly({problems, options.max_trials}, layers);  // It forks, so the GPU must be untouched.
  if (problems.is_graph()) return bench_graph(options);

  const Context context;
  Device& device = current_device();
  const std::filesystem::path database = checked_database_path(problems.database);
  Dispatcher dispatcher(device, database);

  const auto has_epilogue = [](const LayerKind& kind) { return kind.epilogue != Epilogue{}; };
  BenchReport report{.gpu = device.target().gpu,
                     .software = device.software(),
                     .warm = options.warm,
                     .fp32 = problems.fp32,
                     .has_epilogue = std::ranges::any_of(layers, has_epilogue)};
  if (options.verify) report.verification = verify_layers(problems, layers, batches, dispatcher);

  const FloorMeter floor(device);
  Contents for_report;
  ProgressBar bar;
  for (const LayerKind& kind : layers) {
    const std::string label = weight_text(kind.info, kind.epilogue.gated);
    const LinearLayer layer = problems.layer(kind, {random_weight(kind.info, 1)});
    const LinearBenchmark benchmark(device, layer, floor, options.warm ? 0 : cold_rotation_bytes(device));
    for (const int64_t m : batches) {
      bar.update("timing", std::ssize(report.rows), std::ssize(layers) * std::ssize(batches), label);
      report.rows.push_back({kind.info, kind.epilogue.gated, kind.count, m, benchmark.measure(dispatcher, m)});
      require_right(report.rows.back().measured.verdict, label, m);
      for_report.timings.push_back(timing_of(report.rows.back().measured, report.gpu, layer.problem(m), m, kind.name));
    }
  }
  if (!options.warm) OptionalCache(database, Database::Access::write, warn).add(for_report);
  ProgressBar::clear();
  fmt::print("{}", options.json ? report.json() : report.text());
}

}  // namespace nmgen
