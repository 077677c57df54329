// Layers of experts, as the subject of a command.
#include "models/layers/experts.hpp"

#include <set>

#include "support/json.hpp"
#include "tools/cli/bench_report.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/subject.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/experts/benchmark.hpp"

namespace nmgen {
namespace {

/// As in `8 of 128 experts 1536x2048 2:4 bf16 gated`.
std::string experts_text(const ExpertCounts& counts, const Projection& projection) {
  return fmt::format("{} of {} experts {}", counts.active, counts.experts,
                     weight_text(projection.weight, projection.gated));
}

struct ExpertsRow {
  const ExpertsSpec* spec;
  int64_t m;
  ExpertsMeasurement measured;
};

std::string experts_table(const Device& device, std::span<const ExpertsRow> rows) {
  Table table({{"layer"},
               {"m", right},
               {"nmgen", right},
               {"back to back", right},
               {"floor", right},
               {"gate_up", right},
               {"down", right},
               {"error", right},
               {"plans"}});
  const auto number = [](double microseconds) { return fmt::format("{:.1f}", microseconds); };
  for (const auto& [spec, m, measured] : rows) {
    const auto& [gate_up, down] = measured.projections;
    table.add_row(
        {experts_text(spec->counts, spec->projections()[0]), std::to_string(m), number(measured.nmgen),
         number(measured.back_to_back), number(measured.floor), number(gate_up.microseconds), number(down.microseconds),
         fmt::format("{:.1e}", std::max(gate_up.error, down.error)),
         fmt::format("{} and {}, {}", gate_up.plan.family, down.plan.family, source_text(gate_up.plan.source))});
  }
  return fmt::format("{}, {}. Times are in µs, with other routes at each call.\n\n{}", device.target().gpu,
                     device.software(), table.text());
}

std::string experts_json(const Device& device, std::span<const ExpertsRow> rows) {
  const auto json_of_projection = [](const ProjectionMeasurement& own) -> Json {
    return {{"nmgen_us", own.microseconds},
            {"family", own.plan.family},
            {"tiling", own.plan.tiling},
            {"source", source_text(own.plan.source)},
            {"error", own.error}};
  };
  Json report = {{"gpu", device.target().gpu}, {"software", device.software()}};
  for (const auto& [spec, m, measured] : rows) {
    report["results"].push_back({{"experts", spec->counts.experts},
                                 {"active", spec->counts.active},
                                 {"hidden", spec->down.n},
                                 {"width", spec->down.k},
                                 {"pattern", spec->down.pattern.text()},
                                 {"dtype", name_of(spec->down.dtype)},
                                 {"quant", spec->down.quant.text(spec->down.dtype)},
                                 {"m", m},
                                 {"nmgen_us", measured.nmgen},
                                 {"back_to_back_us", measured.back_to_back},
                                 {"floor_us", measured.floor},
                                 {"gate_up", json_of_projection(measured.projections[0])},
                                 {"down", json_of_projection(measured.projections[1])}});
  }
  return report.dump(2) + "\n";
}

class ExpertLayers : public Subject {
 public:
  ExpertLayers(ProblemOptions options, std::vector<ExpertsSpec> specs)
      : options_(std::move(options)), specs_(std::move(specs)) {
    for (const ExpertsSpec& spec : specs_) spec.require_valid();
  }

  std::vector<ProblemGroup> problems() const override {
    std::vector<ProblemGroup> groups;
    for (const ExpertsSpec& spec : specs_) {
      auto& all = groups.emplace_back(ProblemGroup{experts_text(spec.counts, spec.projections()[0])}).problems;
      const ExpertsOp op(spec);
      for (const int m : options_.buckets()) std::ranges::copy(op.problems(m), std::back_inserter(all));
    }
    return groups;
  }

  std::vector<Job> jobs(Dispatcher& dispatcher) const override {
    std::vector<Job> jobs;
    const GroupedJobs maker(dispatcher, routing());
    std::set<std::string> keys;
    for (const ExpertsSpec& spec : specs_) {
      for (const Projection& projection : spec.projections()) {
        for (const int m : options_.buckets()) {
          Job job = maker.job(projection, spec.counts, m);
          job.label = fmt::format("{}, m={}", experts_text(spec.counts, projection), m);
          if (keys.insert(job.problem->key()).second) jobs.push_back(std::move(job));
        }
      }
    }
    return jobs;
  }

  std::string bench(Dispatcher& dispatcher, const BenchChoice& choice) const override {
    std::vector<ExpertsRow> rows;
    ProgressBar bar;
    for (const ExpertsSpec& spec : specs_) {
      const std::string label = experts_text(spec.counts, spec.projections()[0]);
      ExpertsBenchmark benchmark(dispatcher, spec, checked_database_path(options_.database),
                                 choice.warm ? 0 : cold_rotation_bytes(dispatcher.device()));
      for (const int64_t m : options_.batches) {
        bar.update("timing", std::ssize(rows), std::ssize(specs_) * std::ssize(options_.batches), label);
        rows.push_back({&spec, m, with_context(label, [&] { return benchmark.measure(m, routing()); })});
      }
    }
    return (choice.json ? experts_json : experts_table)(dispatcher.device(), rows);
  }

 private:
  Routing routing() const { return options_.experts.skewed ? Routing::skewed : Routing::uniform; }

  ProblemOptions options_;
  std::vector<ExpertsSpec> specs_;
};

}  // namespace

std::unique_ptr<Subject> experts_subject(const ProblemOptions& options, std::vector<ExpertsSpec> specs) {
  return std::make_unique<ExpertLayers>(options, std::move(specs));
}

std::vector<ExpertsSpec> ProblemOptions::shaped_experts() const {
  std::vector<ExpertsSpec> specs;
  for (const LayerKind& kind : distinct_layers()) {
    ExpertsSpec& spec = specs.emplace_back(
        ExpertsSpec{kind.info,
                    kind.info,
                    {experts.count, experts.active, experts.total == 0 ? experts.count : experts.total},
                    !experts.ungated});
    if (spec.gated) spec.gate_up = gate_up_of(spec.gate_up);
    std::swap(spec.down.n, spec.down.k);
    if (epilogue.activation != Activation::none) spec.activation.function = epilogue.activation;
  }
  return specs;
}

}  // namespace nmgen
