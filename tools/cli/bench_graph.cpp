#include "tools/cli/bench_graph.hpp"

#include "nmgen/device.hpp"
#include "runtime/cuda_device.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "tools/cli/bench_report.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/table.hpp"
#include "tuner/attention_workload.hpp"

namespace nmgen {
namespace {

struct PassRow {
  const AttentionProblem* problem;
  Measurement measured;
};

std::string text_of(const Device& device, const HostGraph& graph, std::span<const PassRow> rows) {
  constexpr auto right = Table::Align::right;
  Table table({{"attention"}, {"nmgen", right}, {"serial", right}, {"error", right}, {"plan"}});
  for (const auto& [problem, measured] : rows) {
    table.add_row({attention_text(*problem), fmt::format("{:.1f}", measured.nmgen),
                   fmt::format("{:.1f}", measured.serial), fmt::format("{:.1e}", measured.verdict.relative_error),
                   fmt::format("{}, {}", measured.plan.family, source_text(measured.plan.source))});
  }
  return fmt::format("{}, {}. Times are in µs, on {} rows and {} edges, once prepared.\n\n{}", device.target().gpu,
                     device.software(), graph.rows, graph.edges(), table.text());
}

std::string json_of(const Device& device, const HostGraph& graph, std::span<const PassRow> rows) {
  Json report = {{"gpu", device.target().gpu},
                 {"software", device.software()},
                 {"rows", graph.rows},
                 {"columns", graph.columns},
                 {"edges", graph.edges()}};
  for (const auto& [problem, measured] : rows) {
    report["results"].push_back({{"pass", name_of(problem->pass)},
                                 {"heads", problem->options.heads},
                                 {"head_dim", problem->options.head_dim},
                                 {"dtype", name_of(problem->options.dtype)},
                                 {"nmgen_us", measured.nmgen},
                                 {"serial_us", measured.serial},
                                 {"family", measured.plan.family},
                                 {"tiling", measured.plan.tiling},
                                 {"source", source_text(measured.plan.source)},
                                 {"error", measured.verdict.relative_error}});
  }
  return report.dump(2) + "\n";
}

}  // namespace

void bench_graph(const BenchOptions& options) {
  const GraphProblems chosen = options.problems.graph_problems();
  const Context context;
  Device& device = current_device();
  Dispatcher dispatcher(device, checked_database_path(options.problems.database));
  const auto graph = upload_graph(dispatcher, chosen.graph);
  const AttentionInputs inputs = random_attention_inputs(chosen.graph, chosen.problems.front().options);

  std::vector<PassRow> rows;
  for (const AttentionProblem& problem : chosen.problems) {
    const AttentionWorkload workload(device, *graph, chosen.graph, problem, inputs);
    const Measurement measured = measure_alone(dispatcher, workload);
    if (!measured.verdict.fault.empty())
      fail("{} gave a wrong result: {}", attention_text(problem), measured.verdict.fault);
    rows.push_back({&problem, measured});
  }
  fmt::print("{}", options.json ? json_of(device, chosen.graph, rows) : text_of(device, chosen.graph, rows));
}

}  // namespace nmgen
