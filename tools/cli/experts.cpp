// Layers of experts, as the subject of a command.
#include "models/layers/experts.hpp"

#include <set>

#include "generator/linear/gradient.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "support/json.hpp"
#include "tools/cli/bench_report.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/subject.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/experts/benchmark.hpp"
#include "tuner/experts/verification.hpp"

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

std::string experts_table(const Device& device, std::span<const ExpertsRow> rows,
                          std::optional<Verification> verified) {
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
                     device.software(), table.text()) +
         (verified ? verified->text("mixture") : "");
}

std::string experts_json(const Device& device, std::span<const ExpertsRow> rows, std::optional<Verification> verified) {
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
  if (verified) report["verified"] = {{"layers", verified->layers}, {"error", verified->largest_error}};
  return report.dump(2) + "\n";
}

/// `names` has each expert's layers in turn.
std::array<std::vector<PackedLayer>, 2> projections_in(const PackedReader& model, std::span<const std::string> names,
                                                       bool gated) {
  std::array<std::vector<PackedLayer>, 2> layers;
  for (auto name = names.begin(); name != names.end(); name += gated ? 3 : 2) {
    layers[0].push_back(gated ? stack_layers(model.layer(name[0]), model.layer(name[1]), name[0], name[1])
                              : model.layer(name[0]));
    layers[1].push_back(model.layer(name[gated ? 2 : 1]));
  }
  return layers;
}

/// The backward pass takes one expert at a time, which may have any share of the tokens.
void add_backward(std::vector<std::shared_ptr<const Problem>>& problems, const ExpertsOp& op, int most_tokens) {
  const auto buckets = buckets_up_to(most_tokens);
  for (const int m : buckets)
    problems.push_back(std::make_shared<LinearProblem>(LinearSpec{op.stack(0).layout()->spec().weight}, m));
  for (const int projection : {0, 1}) {
    for (const GradientProblem& problem :
         GradientProblem::all(op.stack(projection).layout()->spec().weight, false, buckets))
      problems.push_back(std::make_shared<GradientProblem>(problem));
  }
}

class ExpertLayers : public Subject {
 public:
  ExpertLayers(ProblemOptions options, std::vector<LayerKind> mixtures)
      : options_(std::move(options)), mixtures_(std::move(mixtures)) {
    for (const LayerKind& kind : mixtures_) specs_.emplace_back(kind.experts.value()).require_valid();
  }

  std::vector<ProblemGroup> problems() const override {
    std::vector<ProblemGroup> groups;
    for (const ExpertsSpec& spec : specs_) {
      auto& all = groups.emplace_back(ProblemGroup{experts_text(spec.counts, spec.projections()[0])}).problems;
      const ExpertsOp op(spec);
      for (const int m : options_.buckets()) std::ranges::copy(op.problems(m), std::back_inserter(all));
      add_backward(all, op, options_.buckets().back());
    }
    return groups;
  }

  std::vector<Job> jobs(Dispatcher& dispatcher) const override {
    std::vector<Job> jobs;
    const GroupedJobs maker(dispatcher, options_.experts.skewed ? std::optional(Routing::skewed) : std::nullopt);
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
    const std::optional<Verification> verified =
        choice.verify ? std::optional(verify(dispatcher.device())) : std::nullopt;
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
    return (choice.json ? experts_json : experts_table)(dispatcher.device(), rows, verified);
  }

 private:
  /// Runs each mixture of a packed model with its own weights.
  Verification verify(Device& device) const {
    const PackedReader model(options_.model.path);
    std::map<std::vector<std::string>, const ExpertsSpec*> spec_of;  // A mixture is in one kind for each pattern.
    for (const LayerKind& kind : mixtures_) {
      for (const std::vector<std::string>& names : kind.sources) spec_of.emplace(names, &kind.experts.value());
    }
    ProgressBar bar;
    Verification done;
    for (const auto& [names, spec] : spec_of) {
      const std::string name = expert_place(names.front()).value().mixture;
      bar.update("verifying", done.layers++, std::ssize(spec_of), name);
      ExpertsLayer layer(projections_in(model, names, spec->gated),
                         {.active = spec->counts.active,
                          .activation = spec->activation,
                          .gated = spec->gated,
                          .database = checked_database_path(options_.database)});
      const double error = with_context(name, [&] { return verify_experts(device, layer, options_.batches); });
      done.largest_error = std::max(done.largest_error, error);
    }
    return done;
  }

  Routing routing() const { return options_.experts.skewed ? Routing::skewed : Routing::uniform; }

  ProblemOptions options_;
  std::vector<LayerKind> mixtures_;
  std::vector<ExpertsSpec> specs_;  ///< One for each of those.
};

}  // namespace

std::unique_ptr<Subject> experts_subject(const ProblemOptions& options, std::vector<LayerKind> mixtures) {
  return std::make_unique<ExpertLayers>(options, std::move(mixtures));
}

ExpertsSpec ExpertsChoice::spec(const WeightInfo& up, Activation activation) const {
  ExpertsSpec spec{ungated ? up : gate_up_of(up), up, {count, active, total == 0 ? count : total}, !ungated};
  std::swap(spec.down.n, spec.down.k);
  if (activation != Activation::none) spec.activation.function = activation;
  return spec;
}

}  // namespace nmgen
