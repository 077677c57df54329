// A model's layers, as the subject of a command.
#include <algorithm>
#include <ctime>
#include <iterator>
#include <map>
#include <set>

#include "formats/weight/packed_weight.hpp"
#include "formats/weight/slicing.hpp"
#include "generator/linear/gradient.hpp"
#include "generator/linear/unsqueezing.hpp"
#include "generator/norm/problem.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "models/layers/head.hpp"
#include "models/layers/names.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "tools/cli/bench_report.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/subject.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/linear/workload.hpp"

namespace nmgen {
namespace {

void require_right(const Verdict& verdict, std::string_view layer, int64_t m) {
  if (!verdict.fault.empty()) fail("{} gave a wrong result at m={}: {}", layer, m, verdict.fault);
}

PackedLayer joined(const PackedReader& model, std::span<const std::string> names) {
  std::vector<PackedLayer> layers;
  std::vector<PackedWeight> weights;
  for (const std::string& name : names) weights.push_back(layers.emplace_back(model.layer(name)).weight);
  const std::optional<PackedWeight> whole = stack_weights(weights);
  if (!whole) fail("{} cannot run as one kernel with the layers that share its input; add --no-fuse", names.front());
  return {*whole, stack_biases(layers)};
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
    const LinearOperands operands(dispatcher.device(), options.spec(*kind), joined(model, names), 0);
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

/// Those that a model may give to nmgen. vLLM gives only RMSNorm, but a checkpoint does not say which kind it has.
std::vector<NormOptions> norms_before(const LayerKind& layer, const ModelChoice& model) {
  const auto are_all = [&](auto is) { return std::ranges::all_of(layer.members, is); };
  if (!model.shapes.empty() || !NormProblem::takes(layer.info.k) || are_all(ends_block)) return {};
  const auto norm = [&](NormKind kind, std::string_view codes) {
    return NormOptions{layer.info.k, layer.info.dtype, kind, std::string(codes)};
  };
  const std::string_view codes = NormProblem::codes_for(layer.info);
  // Only a compiled model's norms make codes.
  if (model.gpus == 0) return {norm(NormKind::rms, "none"), norm(NormKind::rms, codes), norm(NormKind::layer, codes)};
  if (are_all(is_language_head)) return {};
  return {norm(NormKind::rms, codes)};
}

class Layers : public Subject {
 public:
  Layers(ProblemOptions options, std::vector<LayerKind> layers)
      : options_(std::move(options)), layers_(std::move(layers)) {}

  std::vector<ProblemGroup> problems() const override {
    std::vector<ProblemGroup> groups;
    for (const LayerKind& layer : layers_) {
      auto& problems = groups.emplace_back(ProblemGroup{weight_text(layer.info, layer.epilogue.gated)}).problems;
      for (const int m : options_.buckets()) {
        problems.push_back(std::make_shared<LinearProblem>(options_.spec(layer), m));
        if (LinearSpec spec = options_.spec(layer); spec.may_feed_codes()) {
          spec.writes_codes = true;
          problems.push_back(std::make_shared<LinearProblem>(spec, m));
        }
        // A model leaves its own epilogue to PyTorch when it records gradients.
        if (layer.epilogue != options_.epilogue) {
          problems.push_back(std::make_shared<LinearProblem>(options_.spec({.info = layer.info}), m));
        }
      }
      if (const LinearProblem without_room(options_.spec(layer), largest_squeezed_batch);
          unsqueezing_bytes(*without_room.layout, options_.buckets().back()) > 0) {
        problems.push_back(std::make_shared<LinearProblem>(without_room));
      }
      for (const GradientProblem& problem :
           GradientProblem::all(layer.info, layer.epilogue.gated, options_.buckets())) {
        problems.push_back(std::make_shared<GradientProblem>(problem));
      }
      if (!options_.epilogue.gated) problems.push_back(std::make_shared<ExpandProblem>(layer.info));  // For `weight`.
      for (const NormOptions& norm : norms_before(layer, options_.model)) {
        problems.push_back(std::make_shared<NormProblem>(norm));
      }
    }
    return groups;
  }

  std::vector<Job> jobs(Dispatcher& dispatcher) const override {
    std::vector<Job> jobs;
    const LinearJobs maker(dispatcher.device());
    std::set<std::string> keys;  // Layers that differ only in their activation share a winner.
    for (const LayerKind& layer : layers_) {
      for (const int m : options_.buckets()) {
        Job job = maker.job(options_.spec(layer), m);
        job.label = fmt::format("{}, m={}", weight_text(layer.info, layer.epilogue.gated), m);
        if (keys.insert(job.problem->key()).second) jobs.push_back(std::move(job));
      }
    }
    return jobs;
  }

  std::string bench(Dispatcher& dispatcher, const BenchChoice& choice) const override {
    Device& device = dispatcher.device();
    const std::vector<int64_t>& batches = options_.batches;
    const auto has_epilogue = [](const LayerKind& kind) { return kind.epilogue != Epilogue{}; };
    BenchReport report{.gpu = device.target().gpu,
                       .software = device.software(),
                       .warm = choice.warm,
                       .fp32 = options_.fp32,
                       .has_epilogue = std::ranges::any_of(layers_, has_epilogue)};
    if (choice.verify) report.verification = verify_layers(options_, layers_, batches, dispatcher);

    const FloorMeter floor(device);
    Contents for_report;
    ProgressBar bar;
    for (const LayerKind& kind : layers_) {
      const std::string label = weight_text(kind.info, kind.epilogue.gated);
      const LinearSpec spec = options_.spec(kind);
      const LinearBenchmark benchmark(device, spec, floor, choice.warm ? 0 : cold_rotation_bytes(device));
      for (const int64_t m : batches) {
        bar.update("timing", std::ssize(report.rows), std::ssize(layers_) * std::ssize(batches), label);
        const Measurement measured = benchmark.measure(dispatcher, m);
        require_right(measured.verdict, label, m);
        report.rows.push_back({kind.info, kind.epilogue.gated, kind.count, m, measured});
        for_report.timings.push_back(timing_of(measured, report.gpu, LinearProblem(spec, m), m, kind.name));
      }
    }
    if (!choice.warm)
      OptionalCache(checked_database_path(options_.database), Database::Access::write, warn).add(for_report);
    return choice.json ? report.json() : report.text();
  }

 private:
  ProblemOptions options_;
  std::vector<LayerKind> layers_;
};

/// A model that has both plain layers and experts.
class LayersAndExperts : public Subject {
 public:
  LayersAndExperts(std::unique_ptr<Subject> layers, std::unique_ptr<Subject> experts)
      : layers_(std::move(layers)), experts_(std::move(experts)) {}

  std::vector<ProblemGroup> problems() const override {
    std::vector<ProblemGroup> groups = experts_->problems();
    std::ranges::move(layers_->problems(), std::back_inserter(groups));
    return groups;
  }

  std::vector<Job> jobs(Dispatcher& dispatcher) const override {
    std::vector<Job> jobs = experts_->jobs(dispatcher);
    std::ranges::move(layers_->jobs(dispatcher), std::back_inserter(jobs));
    return jobs;
  }

  std::string bench(Dispatcher& dispatcher, const BenchChoice& choice) const override {
    const std::string layers = layers_->bench(dispatcher, choice), experts = experts_->bench(dispatcher, choice);
    if (!choice.json) return layers + '\n' + experts;
    auto report = nlohmann::ordered_json::parse(layers);
    const auto of_experts = nlohmann::ordered_json::parse(experts);
    report["experts"] = of_experts.at("results");
    if (choice.verify) report["verified_experts"] = of_experts.at("verified");
    return report.dump(2) + '\n';
  }

 private:
  std::unique_ptr<Subject> layers_;
  std::unique_ptr<Subject> experts_;
};

}  // namespace

std::unique_ptr<Subject> layers_subject(const ProblemOptions& options) {
  std::vector<LayerKind> layers, mixtures;
  for (LayerKind& kind : options.distinct_layers()) (kind.experts ? mixtures : layers).push_back(std::move(kind));
  if (layers.empty()) return experts_subject(options, mixtures);
  auto plain = std::make_unique<Layers>(options, std::move(layers));
  if (mixtures.empty()) return plain;
  return std::make_unique<LayersAndExperts>(std::move(plain), experts_subject(options, mixtures));
}

}  // namespace nmgen
