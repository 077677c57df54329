// Every attention family joins these tests by being in the generator's list. NMGEN_SWEEP=N makes them N times as long.
#include "generator/attention/family.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "runtime/chooser.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/compiling.hpp"
#include "tests/support/graphs.hpp"
#include "tests/support/values.hpp"
#include "tuner/attention/workload.hpp"

namespace nmgen {
namespace {

struct AttentionCase {
  HostGraph graph;
  AttentionProblem problem;
  Target target;  ///< With few multiprocessors, rows are cut into fewer pieces.
  Candidate candidate;
  float spread;

  Recipe recipe() const { return problem.recipe(candidate, target); }

  std::string text() const {
    return fmt::format("{} {} on sm_{} x{}: {} variant={}, {}x{} with {} edges, spread={}", candidate.family,
                       candidate.tiling.text(), target.arch, target.multiprocessors, problem.key(), problem.variant(),
                       graph.rows, graph.columns, graph.edges(), spread);
  }
};

AttentionOptions any_options(Random& random) {
  const int d =
      one_of({1 + random.below(256), 1 + random.below(12), 8 + 8 * random.below(32), 16, 64, 128, 256}, random);
  const bool is_plain = random.below(3) == 0;
  const auto extra = [&] { return !is_plain && random.below(2) == 0; };
  AttentionOptions options{1 + random.below(d > 64 ? 2 : 5),
                           d,
                           one_of({DType::fp32, DType::fp16, DType::bf16}, random),
                           extra(),
                           extra(),
                           extra(),
                           extra(),
                           {},
                           extra()};
  if (is_plain) return options;
  options.score = one_of({Score::dot, Score::gat, Score::gatv2}, random);
  options.edge_value = options.edge_value && options.score == Score::dot;
  options.self_loops = extra();
  options.weights = extra();
  if (options.score == Score::gatv2 && random.below(2) == 0) {
    options.edge_key = true;
    options.edge_dim = one_of({1 + random.below(80), 1 + random.below(6)}, random);
  }
  return options;
}

HostGraph any_graph(Random& random) {
  const int rows = 1 + random.below(one_of({3, 70, 200}, random));
  if (random.below(3) > 0)
    return graph_with_hubs(rows, 1 + random.below(150), random.below(one_of({10, 900}, random)), random);
  return graph_of_communities(rows, 1 + random.below(4), 1 + random.below(one_of({20, 200}, random)),
                              random.below(2) == 0, random);
}

std::optional<AttentionCase> draw_case(std::string_view family, Pass pass, const Target& target, Random& random) {
  for (int attempt = 0; attempt < 400; ++attempt) {
    HostGraph graph = any_graph(random);
    const AttentionOptions options = any_options(random);
    const int64_t tiles = can_use_windows(options, pass) ? count_tiles(graph) : 0;
    const AttentionProblem problem(options, pass, GraphKind::of(graph.rows, graph.edges(), tiles));
    Target smaller = target;
    smaller.multiprocessors = one_of({target.multiprocessors, 1}, random);
    std::vector<Candidate> candidates = problem.candidates(smaller);
    std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.family != family; });
    if (candidates.empty() || (tiles == 0 && graph.edges() > 1000)) continue;  // Too slow to emulate.
    const Candidate& candidate = candidates[random.below(static_cast<int>(candidates.size()))];
    return AttentionCase{std::move(graph), problem, smaller, candidate, one_of({1.0F, 1.0F, 60.0F, -3.0F}, random)};
  }
  return std::nullopt;
}

std::vector<AttentionCase> draw_cases(const Target& target, int for_each) {
  std::vector<AttentionCase> cases;
  for (const AttentionFamily& family : attention_families()) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      Random random(target.arch, 2 * family.name.size() + static_cast<int>(pass));
      for (int i = 0; i < for_each * sweep_factor(); ++i) {
        std::optional<AttentionCase> drawn = draw_case(family.name, pass, target, random);
        if (!drawn) break;
        cases.push_back(*std::move(drawn));
      }
    }
  }
  return cases;
}

/// With each dtype, several tiles each way, the shortest loads, and heads that end inside an octet or a tile.
std::vector<AttentionCase> projecting_cases(const Target& target) {
  std::vector<AttentionCase> cases;
  Random random(1, 1);
  for (const auto& [heads, d, edge_dim, dtype] :
       {std::tuple{2, 8, 72, DType::bf16}, {3, 5, 1, DType::fp16}, {5, 20, 38, DType::fp32}}) {
    const HostGraph graph = graph_with_hubs(40, 50, 300, random);
    const AttentionOptions options{.heads = heads,
                                   .head_dim = d,
                                   .dtype = dtype,
                                   .edge_key = true,
                                   .score = Score::gatv2,
                                   .self_loops = true,
                                   .weights = edge_dim > 1,
                                   .edge_dim = edge_dim};
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      const AttentionProblem problem(options, pass, graph);
      cases.push_back({graph, problem, target, problem.candidates(target).front(), 1});
    }
  }
  return cases;
}

void check_cases(Device& device, std::vector<AttentionCase> cases) {
  for (const AttentionFamily& family : attention_families()) {
    CHECK(
        std::ranges::any_of(cases, [&](const AttentionCase& drawn) { return drawn.candidate.family == family.name; }));
  }
  std::ranges::move(projecting_cases(device.target()), std::back_inserter(cases));
  Dispatcher dispatcher(device, {});
  OptionalCache no_cache({}, Database::Access::read, warn);
  BinarySet binaries(device.compiler(), device.target());
  for (const AttentionCase& tested : cases) binaries.need(tested.recipe(), no_cache);
  binaries.compile_missing();

  for (const AttentionCase& tested : cases) {
    INFO(tested.text());
    const Plan plan(device, tested.recipe(), [&](const Kernel& kernel) -> std::shared_ptr<const Function> {
      return device.load(kernel, binaries.binary(binaries.key_of(kernel)));
    });
    const auto graph = upload_graph(dispatcher, tested.graph);
    const AttentionWorkload workload(device, *graph, tested.graph, tested.problem,
                                     random_attention_inputs(tested.graph, tested.problem.options, tested.spread));
    CHECK_THAT(workload.check(plan).fault, no_fault());
  }
}

}  // namespace

TEST_CASE("every attention family matches the reference on an emulated Hopper") {
  emulator::EmulatedDevice device(Target::named("H100"));
  check_cases(device, draw_cases(device.target(), 14));
}

TEST_CASE("every attention family matches the reference on an emulated Ampere") {
  emulator::EmulatedDevice device(Target::of_arch("sm_86"));
  check_cases(device, draw_cases(device.target(), 2));
}

TEST_CASE("every attention family matches the reference on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_cases(current_device(), draw_cases(current_device().target(), 30));
}

TEST_CASE("every attention kernel compiles with NVRTC for each architecture") {
  std::vector<AttentionCase> cases = projecting_cases(Target::of_arch("sm_80"));
  for (const char* arch : {"sm_80", "sm_89", "sm_90", "sm_100", "sm_120"})
    std::ranges::move(draw_cases(Target::of_arch(arch), 1), std::back_inserter(cases));
  check_all_compile(cases);
  for (const Step& step : GraphJobsProblem().recipe({}, cases[0].target).steps)
    CHECK(!Nvrtc::newest().compile(step.kernel, cases[0].target).binary.empty());
}

}  // namespace nmgen
