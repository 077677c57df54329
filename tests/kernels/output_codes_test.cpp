// A layer that writes fp8 codes, against the host's codes of what the same candidate writes as y.
#include <cmath>

#include "compress/activations.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "reference/random_weight.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/linear_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

LinearSpec static_layer(int64_t n, int64_t k, bool gated, DType dtype = DType::bf16) {
  return {{n, k, dtype, {2, 4}, Quant::parse("w8a8-fp8,static", dtype)}, Activation::silu, gated};
}

KernelCase writing_codes(KernelCase tested) {
  LinearSpec spec = tested.problem;
  spec.writes_codes = true;
  tested.problem = LinearProblem(spec, tested.problem.batch);
  return tested;
}

/// The residual brings in an infinity and a NaN, and the scale makes the largest codes saturate.
void check_output_codes(Device& device, const KernelCase& plain) {
  INFO(plain.text());
  const WeightInfo& info = plain.problem.weight;
  std::vector cases{plain, writing_codes(plain)};
  for (KernelCase& tested : cases) tested.residual = Residual::separate;
  CHECK(cases[0].recipe().fingerprint == cases[1].recipe().fingerprint);
  const CaseRunner runner(device, cases);
  const PackedLayer host{random_weight(info, 4), SharedBytes::own(from_floats(random_floats(info.n, 2), info.dtype))};
  const auto x = from_floats(random_floats(plain.m * info.k, 1), info.dtype);
  std::vector<float> addends = random_floats(plain.m * plain.problem.output_columns(), 3);
  addends.front() = -INFINITY;
  addends.back() = NAN;
  const auto residual = from_floats(addends, info.dtype);

  std::vector<float> y = to_floats(runner.run(cases[0], host, x, residual), info.dtype);
  REQUIRE(y.size() == addends.size());
  y.front() = y.back() = 0;
  const float scale = cases[1].y_scale = std::ranges::max(y) / 700;
  const Quant quant{.activations = numbers::fp8, .static_activations = true};
  auto wanted = quantise_activations(y, plain.problem.output_columns(), quant, scale).codes;
  auto found = runner.run(cases[1], host, x, residual);
  REQUIRE(found.size() == wanted.size());
  for (const size_t at : {size_t{0}, y.size() - 1}) {
    found[at] |= std::byte{0x80};
    wanted[at] = std::byte{0xff};
  }
  CHECK((found == wanted));
}

void check_families_codes(Device& device) {
  const Target target = device.target();
  const LinearProblem narrow({{70, 256, DType::fp32, Pattern::parse("2:8/1x4")}, Activation::relu}, 9);
  for (const char* family : {"plain", "gather", "grains", "condensed"}) {
    check_output_codes(device, fixed_case(narrow, 9, target, family));
  }
  check_output_codes(device, fixed_case({static_layer(96, 256, true), 3}, 3, target, "decode"));
  const LinearProblem odd({{67, 128, DType::fp16, {2, 4}}}, 20);
  check_output_codes(device, fixed_case(odd, 20, target, "multistage"));
  if (target.arch != 90) return;

  // TMA writes rows that are whole pieces, and threads the others.
  for (const auto& [n, gated, padding] : {std::tuple(160, true, 16), {80, false, 0}, {160, true, 8}}) {
    KernelCase tested = fixed_case({static_layer(n, 256, gated), 256}, 200, target, "warpgroup", {{"boxes", 2}});
    tested.y = {0, padding};
    check_output_codes(device, tested);
  }

  Target small = target;
  small.multiprocessors = 4;  // The last rows then go to a second launch.
  const KernelCase in_waves =
      fixed_case({{{128, 1024, DType::bf16, {2, 4}}}, 1030}, 1030, small, "warpgroup",
                 {{"token_tile", 256}, {"warpgroups", 2}, {"row_peers", 1}, {"token_peers", 1}});
  REQUIRE(in_waves.recipe().steps.back().kernel.name.ends_with("_tail"));
  check_output_codes(device, in_waves);
}

/// In the place of one code. That token's outputs are NaN wherever the weight keeps that column, which here is all.
void check_nan_code(Device& device, std::string_view family, int64_t m) {
  LinearSpec spec = static_layer(64, 256, false);
  spec.weight.pattern = Pattern::parse("dense");
  const KernelCase tested = fixed_case({spec, m}, m, device.target(), family);
  const LinearLayer layer({random_weight(spec.weight, 4)});
  const auto weights = device.allocate(layer.device_bytes()), y = device.allocate(m * 64 * 2);
  layer.load(device, weights.get());
  std::vector codes(m * 256, std::byte{0x30});
  codes[5] = std::byte{0x7f};
  const auto x = uploaded(device, codes), scale = uploaded(device, from_floats(std::vector{1.0F}, DType::fp32));
  const Plan plan(device, tested.recipe(), [&](const Kernel& kernel) {
    return std::shared_ptr(device.load(kernel, device.compiler().compile(kernel, device.target()).binary));
  });
  plan.run(bind(spec, {.weights = weights.get(),
                       .x = x.get(),
                       .y = y.get(),
                       .m = m,
                       .x_scales = reinterpret_cast<const float*>(scale.get())}));
  std::vector<std::byte> bytes(m * 64 * 2);
  device.download(bytes, y.get());
  const std::vector<float> found = to_floats(bytes, DType::bf16);
  const auto is_nan = [](float value) { return std::isnan(value); };
  CHECK(std::all_of(found.begin(), found.begin() + 64, is_nan));
  CHECK(std::none_of(found.begin() + 64, found.end(), is_nan));
}

void check_codes_between_layers(Device& device) {
  check_families_codes(device);
  check_nan_code(device, "decode", 2);
  check_nan_code(device, "plain", 2);
  if (device.target().arch == 90) check_nan_code(device, "warpgroup", 20);
}

}  // namespace

TEST_CASE("output codes are those of y, and carry a NaN on, on the emulator") {
  emulator::EmulatedDevice device;
  check_codes_between_layers(device);
}

TEST_CASE("output codes are those of y, and carry a NaN on, on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  if (!current_device().target().has_fp8()) return skip("no fp8");
  check_codes_between_layers(current_device());
}

TEST_CASE("output codes compile with NVRTC at Llama's sizes, and do not spill") {
  const Target target = Target::named("H100");
  const auto [family, m] = GENERATE(std::pair("decode", 1), std::pair("warpgroup", 64), std::pair("warpgroup", 4096));
  const Recipe recipe = writing_codes(fixed_case({static_layer(28672, 4096, m != 64), m}, m, target, family)).recipe();
  CHECK_THAT(Nvrtc::newest().compile(recipe.steps.back().kernel, target).flaw, no_fault());
}

TEST_CASE("output codes need a scale, a y of their own and a GPU with fp8") {
  alignas(16) std::array<float, 8> memory{};
  float* const at = memory.data();
  LinearSpec spec = static_layer(64, 256, true);
  LinearCall call{.weights = at, .x = at, .y = at + 4, .m = 1, .residual = at + 4, .y_scale = at};
  CHECK_THROWS_WITH(bind(spec, call), contains("without writes_codes"));
  spec.writes_codes = true;
  CHECK_THROWS_WITH(bind(spec, call), contains("y holds codes"));
  call.y_scale = nullptr;
  CHECK_THROWS_WITH(bind(spec, call), contains("y_scale is null"));
  spec.weight.quant = {};
  CHECK_THROWS_WITH(LinearProblem(spec, 1).candidates(Target::named("A100")), contains("sm_89"));
}

}  // namespace nmgen
