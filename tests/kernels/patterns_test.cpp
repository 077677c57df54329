// Weights that a layout holds under a looser pattern, or as bitmaps.
#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/uneven_weights.hpp"

namespace nmgen {
namespace {

constexpr std::array tensor_families = {"decode", "multistage", "warpgroup"};

/// Each in every family on the tensor cores that takes it, or in one of them.
std::vector<KernelCase> draw_held(const Target& target, bool in_every_family) {
  constexpr auto wanted = std::to_array<std::pair<const char*, const char*>>({{"50%", "none"},
                                                                              {"70%", "none"},

                                                                              {"4:8", "w8a16-int8"},
                                                                              {"60%", "w8a16-fp8"},
                                                                              {"50%", "w8a8-fp8"},
                                                                              {"16:32", "w8a8-int8"},
                                                                              {"2:4/1x2", "none"},
                                                                              {"2:4/1x2", "w4a16-nvfp4"},
                                                                              {"2:4/1x2", "w8a8-fp8"},
                                                                              {"4:8", "w4a16"},
                                                                              {"6:8", "w8a8-int8"},
                                                                              {"2:8", "w4a8-int8"},
                                                                              {"50%", "w4a16-nf4"},
                                                                              {"1:4/1x64", "none"}});
  std::vector<KernelCase> cases;
  Random random(target.arch, 2);
  for (size_t i = 0; i < wanted.size() * sweep_factor(); ++i) {
    const auto [pattern, preset] = wanted[i % wanted.size()];
    std::vector<KernelCase> drawn;
    for (const char* family : tensor_families) {
      const DType dtype = one_of({DType::bf16, DType::fp16}, random);
      if (auto one = draw_case(family, target, {preset, Pattern::parse(pattern), dtype}, random))
        drawn.push_back(*std::move(one));
    }
    for (size_t j = 0; j < drawn.size(); ++j) {
      if (in_every_family || j == i % drawn.size()) cases.push_back(drawn[j]);
    }
  }
  return cases;
}

/// k is long enough for a warp to look in the table twice.
void check_uneven_weights(Device& device) {
  struct Uneven {
    const char* quant;
    int64_t k;
    int64_t m;
    const char* family;
    std::vector<std::pair<std::string_view, int>> tiling = {};
  };
  const std::vector<Uneven> all = {{"none", 4300, 3, "decode", {{"warps", 2}, {"split", 1}, {"row_tile", 32}}},
                                   {"none", 2200, 33, "multistage"},
                                   {"none", 520, 16, "warpgroup"},
                                   {"w8a16-int8,group=32", 520, 5, "decode"},
                                   {"w8a8-fp8,block", 520, 16, "warpgroup"},
                                   {"w8a8-int8", 520, 2, "plain"},
                                   {"none", 200, 513, "unsqueezed"},
                                   {"w8a16-int8,group=32", 200, 513, "unsqueezed"},
                                   {"w8a8-fp8,block", 200, 513, "unsqueezed"}};
  for (const auto& [quant, k, m, family, tiling] : all) {
    const PackedWeight weight = uneven_weight(70, k, DType::bf16, quant);
    const LinearProblem problem({weight.info}, m);
    if (!problem.runs_on(device.target()) || (family == std::string_view("warpgroup") && !device.target().has_wgmma()))
      continue;
    REQUIRE(problem.tensor_step().is_ragged());
    const KernelCase tested = fixed_case(problem, m, device.target(), family, tiling);
    INFO(tested.text());
    const std::vector<std::byte> x = from_floats(random_floats(m * k, 2), DType::bf16);
    const std::vector<std::byte> y = CaseRunner(device, {&tested, 1}).run(tested, {weight}, x);
    const Reference reference = linear_reference(weight, {to_floats(x, DType::bf16)});
    CHECK_THAT(compare(reference, indices_below(m), y, weight.info.n).fault, no_fault());
  }
}

/// With a family on `mma`, x is staged only if it is not aligned.
void check_pairs(Device& device) {
  std::vector<KernelCase> cases;
  const auto add = [&](const char* quant, int64_t m, const char* family, int x_offset) {
    const WeightInfo info{70, 328, DType::bf16, Pattern::parse("2:4/1x2"), Quant::parse(quant, DType::bf16)};
    cases.push_back(fixed_case(LinearProblem({info}, m), m, device.target(), family));
    cases.back().x.offset = x_offset;
  };
  add("none", 1, "decode", 0);
  add("w4a16", 12, "decode", 1);
  add("none", 40, "multistage", 0);
  if (device.target().has_wgmma()) add("w4a16", 40, "warpgroup", 1);
  check_cases(device, cases);
}

/// The copy has the tables and scales that staging and the epilogue read.
void check_unsqueezing(Device& device) {
  std::vector<KernelCase> cases;
  const auto add = [&](const char* pattern, const char* quant, bool is_permuted, bool is_gated) {
    const WeightInfo info{70, 136, DType::fp16, Pattern::parse(pattern), Quant::parse(quant, DType::fp16), is_permuted};
    cases.push_back(
        fixed_case(LinearProblem({info, Activation::silu, is_gated}, 520), 520, device.target(), "unsqueezed"));
    cases.back().constant_weights = cases.back().bias = true;
  };
  add("70%", "none", false, true);
  add("4:8", "w8a16-fp8", true, false);
  add("50%", "w8a8-int8,static", true, true);
  add("50%", "w8a8-int8,outliers", false, false);
  check_cases(device, cases);
}

}  // namespace

TEST_CASE("an unsqueezed weight gives the same results on the emulator") {
  emulator::EmulatedDevice device(GENERATE(Target::named("H100"), Target::named("A100")));
  check_unsqueezing(device);
}

TEST_CASE("unstructured and loosened weights match the reference on an emulated Hopper") {
  emulator::EmulatedDevice device(Target::named("H100"));
  check_cases(device, draw_held(device.target(), /*in_every_family=*/sweep_factor() > 1));
}

TEST_CASE("unstructured weights are right for any spread of zeros on the emulator") {
  emulator::EmulatedDevice device(Target::named("H100"));
  check_uneven_weights(device);
}

TEST_CASE("2:4 in pairs runs on the sparse tensor cores of the emulator") {
  emulator::EmulatedDevice device(Target::named("H100"));
  check_pairs(device);
}

TEST_CASE("unstructured and loosened weights match the reference on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_uneven_weights(current_device());
  check_pairs(current_device());
  check_unsqueezing(current_device());
  check_cases(current_device(), draw_held(current_device().target(), /*in_every_family=*/true));
}

TEST_CASE("unstructured weights' default kernels compile with no flaw") {
  const auto check = [](const char* gpu, const char* quant, int64_t m, int64_t n = 4096) {
    const Target target = Target::named(gpu);
    const LinearProblem problem({{n, 4096, DType::bf16, Pattern::parse("50%"), Quant::parse(quant, DType::bf16)}}, m);
    INFO(gpu << " " << problem.key());
    const Recipe recipe = problem.recipe(problem.candidates(target).front(), target);
    CHECK_THAT(Nvrtc::newest().compile(recipe.steps.back().kernel, target).flaw, no_fault());
  };
  check("H100", "none", 1);
  check("H100", "none", 64, 28672);
  check("H100", "none", 1024);
  check("H100", "w8a8-fp8", 256);
  check("A100", "w8a16-int8", 256);
}

}  // namespace nmgen
