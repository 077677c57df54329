// Attention over masks against the reference. NMGEN_SWEEP=N adds N - 1 random cases for each that is listed.
#include <cmath>

#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/masks/mask_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/values.hpp"
#include "tuner/masks/workload.hpp"
#include "tuner/operations.hpp"

namespace nmgen {
namespace {

struct MaskCase {
  MaskOptions options;
  Pass pass;
  std::string family;
  std::string tiling;
  MaskInputs inputs;  ///< With no operands yet.
  float spread = 1;
  std::function<void(MaskInputs&)> adjust = [](MaskInputs&) {};
};

/// Tiles are by chance empty, full, one quarter or scattered, and the first rows of the last keep nothing.
MaskRule patchwork(uint64_t seed) {
  return [=](int mask, int row, int column) {
    const int kind = Random(seed + mask, row / tile_size * 64 + column / tile_size).below(8);
    if (kind < 2) return kind > 0;
    if (kind >= 4) return row / 64 % 2 * 2 + column / 64 % 2 == kind - 4;
    return row % tile_size > 2 && Random(seed + mask, uint64_t{1} * row << 20 | column).below(kind == 3 ? 2 : 30) == 0;
  };
}

bool causal(int /*mask*/, int row, int column) { return column <= row; }

/// One line is empty, one is long enough to go round any ring, and the others have one tile.
bool comb(int /*mask*/, int row, int column) {
  return row / tile_size != 1 && column / tile_size != 1 && (row < tile_size || column < tile_size);
}

/// Returns the relative error.
double check_case(Device& device, const MaskCase& tested) {
  const MaskProblem problem(tested.options, tested.pass, {});
  const MaskShape& shape = tested.inputs.shape;
  INFO(fmt::format("{} {} on {}: {}x{} in {}x{} masks, {} sequences, {} heads over {}, spread={}", tested.family,
                   tested.tiling, problem.key(), shape.rows, shape.columns, shape.batch, shape.heads,
                   tested.inputs.batch, tested.inputs.heads, tested.inputs.key_heads, tested.spread));
  Target target = device.target();
  target.multiprocessors = 2;  // So that a persistent block has several items.
  const std::optional<Candidate> candidate = problem.find(tested.family, tested.tiling, target);
  REQUIRE(candidate);
  const Plan plan(device, problem.recipe(*candidate, target),
                  [&](const Kernel& kernel) -> std::shared_ptr<const Function> {
                    return device.load(kernel, device.compiler().compile(kernel, target).binary);
                  });
  MaskInputs inputs = with_random_operands(tested.inputs, tested.options, tested.spread);
  tested.adjust(inputs);
  const Verdict verdict = MaskWorkload(device, problem, inputs).check(plan);
  CHECK_THAT(verdict.fault, no_fault());
  return verdict.relative_error;
}

MaskCase any_case(const Target& target, Random& random) {
  MaskOptions options{one_of({8 + 8 * random.below(32), 64, 128}, random),
                      one_of({DType::fp16, DType::bf16}, random),
                      random.below(3) == 0,
                      random.below(2) == 0,
                      random.below(3) == 0,
                      random.below(3) == 0};
  const Pass pass = one_of({Pass::forward, Pass::backward}, random);
  const MaskProblem problem(options, pass, {});
  const std::vector<Candidate> candidates = problem.candidates(target);
  const Candidate& candidate = candidates[random.below(static_cast<int>(candidates.size()))];
  const int batch = 1 + random.below(2), key_heads = 1 + random.below(2), heads = key_heads * (1 + random.below(2));
  const auto tokens = [&] { return 1 + random.below(one_of({5, 300, 500}, random)); };
  const MaskShape shape{tokens(), tokens(), one_of({1, batch}, random), one_of({1, heads}, random)};
  return {options,
          pass,
          std::string(candidate.family),
          candidate.tiling.text(),
          {shape, patchwork(random.bits()), batch, heads, key_heads},
          problem.options.quantised ? 1 : one_of({1.0F, 1.0F, 30.0F}, random)};
}

void check_cases(Device& device, const std::vector<MaskCase>& cases, int random_factor) {
  for (const MaskCase& tested : cases) {
    // These are large enough to meet the limit without the reference's allowance for bad luck.
    CHECK(check_case(device, tested) <
          (tested.options.quantised ? 0.045 : precision_of(tested.options.dtype).norm_limit));
  }
  Random random(device.target().arch);
  for (size_t i = 0; i < cases.size() * random_factor; ++i) check_case(device, any_case(device.target(), random));
}

/// Some rows have only -inf, and some a bias so low that it leaves no trace of their products.
void add_extreme_biases(MaskInputs& inputs) {
  for (size_t i = 0; i < inputs.bias.size(); ++i) {
    if (i / inputs.shape.columns % 7 == 3 || i % 5 == 0) inputs.bias[i] = -INFINITY;
    if (i % 11 == 0) inputs.bias[i] = i / inputs.shape.columns % 7 == 3 ? -INFINITY : -0x1.fep127F;
  }
}

/// Their products are exact, and some tie, so even huge scores have one right softmax.
void make_integers(MaskInputs& inputs) {
  for (float& value : inputs.q) value = std::round(value);
  for (float& value : inputs.k) value = std::round(value);
}

/// Without smoothing and scales, the codes could not follow these.
void add_outliers(MaskInputs& inputs) {
  for (size_t i = 0; i < inputs.k.size(); ++i) {
    const size_t feature = i % inputs.head_dim, token = i / inputs.head_dim / inputs.key_heads;
    if (feature == 3) inputs.k[i] = std::round(inputs.k[i] * 8) / 8 + 100;
    if (feature == 5) inputs.k[i] = std::round(inputs.k[i] * 8) / 1024;
    if (token / tile_size % 2 == 1) inputs.v[i] *= 2;
  }
  for (size_t i = 5; i < inputs.q.size(); i += inputs.head_dim) inputs.q[i] *= 128;
}

/// Key j is ±1 by the bits of j, and each query is a key. So one score of each row is far above the rest.
void make_huge_matches(MaskInputs& inputs) {
  const auto feature = [&](size_t i) { return (i / inputs.head_dim >> i % 8 & 1) == 0 ? -1.0F : 1.0F; };
  for (size_t i = 0; i < inputs.q.size(); ++i) inputs.q[i] = feature(i) * 0x1p20F;
  for (size_t i = 0; i < inputs.k.size(); ++i) inputs.k[i] = feature(i) * 0x1p20F;
}

/// The factor from products to scores underflows, and each row is a mean of values.
void make_scores_vanish(MaskInputs& inputs) {
  std::ranges::fill(inputs.q, 0.0F);
  inputs.scale = 1e-30F;
}

constexpr MaskOptions everything{
    .head_dim = 24, .dtype = DType::bf16, .bias = true, .fp32_bias = true, .dropout = true};

std::vector<MaskCase> wgmma_cases() {
  const std::string family = "mask_wgmma", turns = "persistent=1 pingpong=1 ";
  const MaskInputs grouped{{150, 200, 2, 2}, patchwork(1), 2, 2, 1};
  return {
      {{128}, Pass::forward, family, turns + "step=128", {{300, 600}, comb}, 30},
      {{128}, Pass::backward, family, "column_step=64 " + turns + "step=128", {{384, 384}, comb}},
      {everything, Pass::forward, family, "step=64", grouped, 1, add_extreme_biases},
      {everything, Pass::backward, family, "column_step=32 persistent=1 step=64", grouped, 1, add_extreme_biases},
      {{200}, Pass::backward, family, "column_step=32 pingpong=1 step=32", {{100, 70}, causal}},
      {{.head_dim = 72, .quantised = true},
       Pass::forward,
       family,
       turns + "step=128",
       {{260, 420}, comb, 1, 2, 1},
       1,
       add_outliers},
      {{.head_dim = 64, .dtype = DType::bf16, .quantised = true},
       Pass::forward,
       family,
       "step=128",
       {{256, 256}, causal},
       1,
       make_huge_matches},
      {{.head_dim = 64, .quantised = true},
       Pass::forward,
       family,
       "step=128",
       {{130, 130}, causal},
       1,
       make_scores_vanish},
  };
}

std::vector<MaskCase> mma_cases() {
  const std::string family = "mask_mma";
  constexpr MaskOptions narrow{16, DType::bf16};
  return {
      {{128}, Pass::forward, family, "step=64 warps=8", {{260, 300}, comb}},
      {narrow, Pass::forward, family, "step=64 warps=4", {{140, 140}, causal}, 1e12F, make_integers},
      {narrow, Pass::backward, family, "column_step=16 step=32 warps=4", {{140, 140}, causal}, 1e12F, make_integers},
      {everything, Pass::backward, family, "column_step=16 step=32 warps=4", {{150, 140, 1, 2}, patchwork(2), 2, 2, 1}},
  };
}

}  // namespace

TEST_CASE("attention over masks matches the reference on an emulated Hopper") {
  emulator::EmulatedDevice device(Target::named("H100"));
  check_cases(device, wgmma_cases(), sweep_factor() - 1);
}

TEST_CASE("attention over masks matches the reference on an emulated Ampere") {
  emulator::EmulatedDevice device(Target::of_arch("sm_86"));
  check_cases(device, mma_cases(), sweep_factor() - 1);
}

TEST_CASE("attention over masks matches the reference on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  if (current_device().target().has_wgmma()) check_cases(current_device(), wgmma_cases(), 4 * sweep_factor());
  check_cases(current_device(), mma_cases(), 4 * sweep_factor());
}

TEST_CASE("the winner of a search over a repeated batch is what a call runs") {
  const TemporaryFolder folder;
  const MaskOptions options{8};
  const MaskProblem problem(options, Pass::forward, {});
  emulator::EmulatedDevice device(Target::named("A100"));
  device.scripted_time = [](const Kernel&) { return 100.0; };
  Database database(folder / "tuning.db", Database::Access::write);
  const MaskWorkload workload(device, problem, with_random_operands({{20, 30}, causal}, options), 2);
  const Trial winner = Search(device, database, {.max_trials = 1}).tune(workload);

  const PlanInfo info = MaskOp(options, folder / "tuning.db").resolve(device, Pass::forward, {}).info;
  CHECK(info.source == PlanSource::user_database);
  CHECK(info.tiling == winner.tiling);
}

TEST_CASE("the untuned kernels for masks neither spill nor serialise their products") {
  const auto check = [](const MaskOptions& options, Pass pass, const Target& target) {
    const MaskProblem problem(options, pass, {16});
    for (const Step& step : problem.recipe(problem.candidates(target).front(), target).steps) {
      INFO(step.kernel.source);
      CHECK_THAT(Nvrtc::newest().compile(step.kernel, target).flaw, no_fault());
    }
  };
  check({128}, Pass::forward, Target::named("H100"));
  check({128}, Pass::backward, Target::named("H100"));
  check({.head_dim = 128, .quantised = true}, Pass::forward, Target::named("H100"));
  check({64}, Pass::forward, Target::named("A100"));
}

TEST_CASE("every width of head has a candidate on every architecture, and a key that names it") {
  for (const char* arch : {"sm_80", "sm_86", "sm_90", "sm_100", "sm_120"}) {
    for (const int d : {8, 128, 136, 256}) {
      for (const Pass pass : {Pass::forward, Pass::backward}) {
        const MaskProblem problem({.head_dim = d, .bias = d > 8, .quantised = true}, pass, {64, true});
        INFO(problem.key() << " on " << arch);
        const std::vector<Candidate> candidates = problem.candidates(Target::of_arch(arch));
        REQUIRE(!candidates.empty());
        CHECK(candidates.front().family == (Target::of_arch(arch).has_wgmma() ? "mask_wgmma" : "mask_mma"));
        REQUIRE(problem_of(problem.key()) != nullptr);
        CHECK(problem_of(problem.key())->key() == problem.key());
      }
    }
  }
}

}  // namespace nmgen
