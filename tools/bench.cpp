#include "tools/bench.hpp"

#include <algorithm>

#include "formats/errors.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda_device.hpp"
#include "tools/bench_graph.hpp"
#include "tools/bench_report.hpp"
#include "tools/database_commands.hpp"
#include "tools/progress_bar.hpp"

namespace nmgen {
namespace {

void require_right(const Verdict& verdict, std::string_view layer, int64_t m) {
  if (!verdict.fault.empty()) fail("{} gave a wrong result at m={}: {}", layer, m, verdict.fault);
}

/// Runs each layer of a packed model with its own weights and bias.
Verification verify_layers(const ProblemOptions& options, std::span<const LayerKind> kinds,
                           std::span<const int64_t> batches, Dispatcher& dispatcher) {
  const PackedReader model(options.model.path);
  ProgressBar bar;
  int64_t total = 0;
  for (const LayerKind& kind : kinds) total += kind.count;
  Verification done;
  for (const LayerKind& kind : kinds) {
    for (const std::string& name : kind.members) {
      bar.update("verifying", done.layers++, total, name);
      const LinearOperands operands(current_device(), LinearLayer(model.layer(name), options.activation, options.gated),
                                    0);
      for (const int64_t m : batches) {
        const LinearWorkload workload(operands, m);
        const Verdict verdict = workload.check(dispatcher.resolve(workload.problem()).plan);
        require_right(verdict, name, m);
        done.largest_error = std::max(done.largest_error, verdict.relative_error);
      }
    }
  }
  return done;
}

}  // namespace

void run_bench(const BenchOptions& options) {
  const ProblemOptions& problems = options.problems;
  if (problems.is_graph()) return bench_graph(options);

  const std::vector<LayerKind> layers = problems.distinct_layers();
  const std::vector<int64_t> batches = problems.batches.empty() ? std::vector<int64_t>{1, 16, 256} : problems.batches;
  const Context context;
  Device& device = current_device();
  Dispatcher dispatcher(device, checked_database_path(problems.database));

  BenchReport report{.gpu = device.target().gpu,
                     .software = device.software(),
                     .warm = options.warm,
                     .has_epilogue = problems.gated || problems.activation != Activation::none};
  if (options.verify) report.verification = verify_layers(problems, layers, batches, dispatcher);

  const FloorMeter floor(device);
  ProgressBar bar;
  for (const LayerKind& kind : layers) {
    const LinearLayer layer({random_weight(kind.info, 1)}, problems.activation, problems.gated);
    const LinearBenchmark benchmark(device, layer, floor, options.warm ? 0 : cold_rotation_bytes(device));
    for (const int64_t m : batches) {
      bar.update("timing", std::ssize(report.rows), std::ssize(layers) * std::ssize(batches), weight_text(kind.info));
      report.rows.push_back({kind.info, kind.count, m, benchmark.measure(dispatcher, m)});
      require_right(report.rows.back().measured.verdict, weight_text(kind.info), m);
    }
  }
  ProgressBar::clear();
  fmt::print("{}", options.json ? report.json() : report.text());
}

}  // namespace nmgen
