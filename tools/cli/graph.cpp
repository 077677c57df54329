// Attention over a graph file, as the subject of a command.
#include "formats/graph/graph_file.hpp"
#include "generator/attention/graph_jobs.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "tools/cli/bench_report.hpp"
#include "tools/cli/subject.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/attention/workload.hpp"

namespace nmgen {
namespace {

/// As in `forward 8x16 fp16`.
std::string attention_text(const AttentionProblem& problem) {
  const AttentionOptions& options = problem.options;
  return fmt::format("{} {}x{} {}{}", name_of(problem.pass), options.heads, options.head_dim, name_of(options.dtype),
                     options.score == Score::dot ? "" : fmt::format(" {}", name_of(options.score)));
}

struct PassRow {
  const AttentionProblem* problem;
  Measurement measured;
};

std::string text_of(const Device& device, const HostGraph& graph, std::span<const PassRow> rows) {
  Table table({{"attention"}, {"nmgen", right}, {"back to back", right}, {"error", right}, {"plan"}});
  for (const auto& [problem, measured] : rows) {
    table.add_row({attention_text(*problem), fmt::format("{:.1f}", measured.nmgen),
                   fmt::format("{:.1f}", measured.back_to_back), fmt::format("{:.1e}", measured.verdict.relative_error),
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
                                 {"score", name_of(problem->options.score)},
                                 {"nmgen_us", measured.nmgen},
                                 {"back_to_back_us", measured.back_to_back},
                                 {"serial_us", measured.serial},
                                 {"family", measured.plan.family},
                                 {"tiling", measured.plan.tiling},
                                 {"source", source_text(measured.plan.source)},
                                 {"error", measured.verdict.relative_error}});
  }
  return report.dump(2) + "\n";
}

/// The graphs that are served may be larger or denser than the one in the file, and so have another family. Few of
/// these differ in their kernels.
std::vector<std::shared_ptr<const Problem>> on_any_graph(AttentionProblem problem) {
  std::vector<std::shared_ptr<const Problem>> problems;
  for (const GraphKind kind : GraphKind::all()) {
    if (kind.reuse > 0 && !can_use_windows(problem.options, problem.pass)) continue;
    problem.graph = kind;
    for (const bool fp32_bias : {false, true}) {
      problem.options.fp32_bias = fp32_bias;
      if (problem.options.bias || !fp32_bias) problems.push_back(std::make_shared<AttentionProblem>(problem));
    }
  }
  return problems;
}

class GraphAttention : public Subject {
 public:
  GraphAttention(const std::filesystem::path& path, const GraphChoice& choice, DType dtype)
      : graph_(read_graph(path, choice.undirected, ProgressBar().callback(),
                          choice.repeats ? Repeats::kept : Repeats::merged)) {
    const AttentionOptions options{.heads = choice.heads,
                                   .head_dim = choice.head_dim,
                                   .dtype = dtype,
                                   .bias = choice.bias,
                                   .edge_key = choice.edge_features || choice.edge_dim > 0,
                                   .edge_value = choice.edge_features && choice.score == Score::dot,
                                   .dropout = choice.dropout,
                                   .score = choice.score,
                                   .self_loops = choice.self_loops,
                                   .weights = choice.weights,
                                   .edge_dim = choice.edge_dim};
    for (const Pass pass : choice.passes) passes_.push_back(std::make_shared<AttentionProblem>(options, pass, graph_));
  }

  std::vector<ProblemGroup> problems() const override {
    ProblemGroup group{"attention"};
    for (const auto& pass : passes_) std::ranges::move(on_any_graph(*pass), std::back_inserter(group.problems));
    group.problems.push_back(std::make_shared<GraphJobsProblem>());
    return {group};
  }

  std::vector<Job> jobs(Dispatcher& dispatcher) const override {
    const std::shared_ptr graph = upload_graph(dispatcher, graph_);
    std::vector<Job> jobs;
    for (const auto& problem : passes_) {
      const auto make_workload = [&, graph] {
        return std::make_unique<AttentionWorkload>(dispatcher.device(), *graph, graph_, *problem,
                                                   random_attention_inputs(graph_, problem->options));
      };
      jobs.push_back({.problem = problem, .make_workload = make_workload, .label = attention_text(*problem)});
    }
    return jobs;
  }

  std::string bench(Dispatcher& dispatcher, const BenchChoice& choice) const override {
    std::vector<PassRow> rows;
    for (size_t i = 0; const Job& job : jobs(dispatcher)) {
      const Measurement measured = measure_alone(dispatcher, *job.make_workload());
      if (!measured.verdict.fault.empty()) fail("{} gave a wrong result: {}", job.label, measured.verdict.fault);
      rows.push_back({passes_[i++].get(), measured});
    }
    return (choice.json ? json_of : text_of)(dispatcher.device(), graph_, rows);
  }

 private:
  HostGraph graph_;
  std::vector<std::shared_ptr<const AttentionProblem>> passes_;
};

}  // namespace

std::unique_ptr<Subject> graph_subject(const ProblemOptions& options) {
  return std::make_unique<GraphAttention>(options.model.path, options.graph, options.model.dtype.value_or(DType::fp16));
}

}  // namespace nmgen
