#include <cmath>

#include "compress/activations.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/norm/norm_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

using Bytes = std::vector<std::byte>;

/// One warp and many, whole and ragged rounds, and the widest row.
std::vector<NormOptions> awkward_norms() {
  return {{8, DType::fp16, NormKind::layer, "int8"},  {520, DType::bf16, NormKind::rms, "fp8"},
          {4096, DType::bf16, NormKind::rms, "none"}, {1032, DType::fp32, NormKind::layer, "none"},
          {8200, DType::fp16, NormKind::rms, "int8"}, {32768, DType::bf16, NormKind::layer, "fp8"}};
}

/// Tokens of very different sizes, one of them zero and one far from it.
std::vector<float> tokens_for(const NormOptions& options, uint64_t seed) {
  constexpr std::array sizes = {1.0F, 0.0F, 1e-3F, 300.0F, 1.0F};
  std::vector<float> x = random_rounded(std::ssize(sizes) * options.features, options.dtype, seed);
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t token = i / options.features;
    x[i] = x[i] * sizes[token] + (token + 1 == sizes.size() ? 50.0F : 0.0F);
  }
  return to_floats(from_floats(x, options.dtype), options.dtype);
}

ExpectedTensor exact_norm(const NormOptions& options, std::span<const float> x, std::span<const float> weight,
                          std::span<const float> bias, double epsilon) {
  const int64_t k = options.features;
  ExpectedTensor y = ExpectedTensor::zeros(options.dtype, std::ssize(x) / k, k);
  for (int64_t first = 0; first < std::ssize(x); first += k) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < k && options.kind == NormKind::layer; ++i) mean += double{x[first + i]} / k;
    for (int64_t i = 0; i < k; ++i) variance += std::pow(x[first + i] - mean, 2) / k;
    for (int64_t i = 0; i < k; ++i) {
      const double factor = (weight.empty() ? 1 : weight[i]) / std::sqrt(variance + epsilon);
      const double terms = (std::abs(x[first + i]) + std::abs(mean) + std::sqrt(variance)) * std::abs(factor);
      y.set(first + i, (x[first + i] - mean) * factor + (bias.empty() ? 0 : bias[i]), 1e-6 * terms);
    }
  }
  return y;
}

Bytes downloaded(Device& device, const std::shared_ptr<std::byte>& from, size_t size) {
  Bytes bytes(size);
  device.download(bytes, from.get());
  return bytes;
}

void check_norm(Device& device, const NormOptions& options, bool has_everything) {
  const DType dtype = options.dtype;
  const std::vector<float> x = tokens_for(options, 1), residual = tokens_for(options, 2);
  const std::vector<float> weight = random_rounded(has_everything ? options.features : 0, dtype, 3);
  const std::vector<float> bias = random_rounded(has_everything ? options.features : 0, dtype, 4);
  std::vector<float> sum = x;
  if (has_everything) std::ranges::transform(x, residual, sum.begin(), std::plus());
  const Bytes rounded_sum = from_floats(sum, dtype);

  const int64_t m = std::ssize(x) / options.features;
  const NumberFormat* format = NormProblem(options).codes;
  const auto upload = [&](std::span<const float> values) { return uploaded(device, from_floats(values, dtype)); };
  const auto x_then_y = upload(x), residual_then_sum = upload(residual), weights = upload(weight),
             biases = upload(bias);
  const auto codes = device.allocate(format != nullptr ? x.size() : 0);
  const auto scales = device.allocate(format != nullptr ? m * sizeof(float) : 0);
  constexpr float epsilon = 1e-6F;
  NormOp(options).run(device, {.x = x_then_y.get(),
                               .y = x_then_y.get(),
                               .m = m,
                               .weight = weights.get(),
                               .bias = biases.get(),
                               .epsilon = epsilon,
                               .residual = has_everything ? residual_then_sum.get() : nullptr,
                               .sum = residual_then_sum.get(),
                               .codes = codes.get(),
                               .scales = reinterpret_cast<float*>(scales.get()),
                               .feeds_layer = has_everything});

  const Bytes y = downloaded(device, x_then_y, rounded_sum.size());
  CHECK_THAT(exact_norm(options, to_floats(rounded_sum, dtype), weight, bias, epsilon).compare("y", y).fault,
             no_fault());
  CHECK((downloaded(device, residual_then_sum, y.size()) == rounded_sum));
  if (format == nullptr) return;
  const QuantisedActivations host =
      quantise_activations(to_floats(y, dtype), options.features, {.activations = format});
  CHECK((downloaded(device, codes, x.size()) == host.codes));
  CHECK(to_floats(downloaded(device, scales, m * sizeof(float)), DType::fp32) == host.scales);
  if (format != numbers::fp8) return;

  constexpr float y_scale = 0.003F;  // Some codes saturate.
  const auto scale = uploaded(device, std::as_bytes(std::span(&y_scale, 1)));
  sum.back() = INFINITY;
  const auto spoilt = upload(sum);
  NormOp(options).run(device, {.x = spoilt.get(),
                               .m = m,
                               .weight = weights.get(),
                               .bias = biases.get(),
                               .epsilon = epsilon,
                               .codes = codes.get(),
                               .y_scale = reinterpret_cast<const float*>(scale.get())});
  const Bytes found = downloaded(device, codes, x.size());
  const Quant quant{.activations = format, .static_activations = true};
  const Bytes wanted = quantise_activations(to_floats(y, dtype), options.features, quant, y_scale).codes;
  CHECK(std::equal(found.begin(), found.end() - options.features, wanted.begin()));
  CHECK((found.back() | std::byte{0x80}) == std::byte{0xff});
}

void check_norms(Device& device) {
  const TemporaryFolder folder;
  for (NormOptions options : awkward_norms()) {
    if (options.codes == "fp8" && !device.target().has_fp8()) continue;
    options.database = folder / "user.db";
    INFO(NormProblem(options).key());
    for (const bool has_everything : {false, true}) check_norm(device, options, has_everything);
  }
}

/// Plans outlive a test, and know their device by its address.
Device& lasting_emulator() {
  static auto& device = *new emulator::EmulatedDevice(Target::named("H100"));
  return device;
}

}  // namespace

TEST_CASE("a norm matches float64, and makes the host's codes, on the emulator") { check_norms(lasting_emulator()); }

TEST_CASE("a norm matches float64, and makes the host's codes, on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_norms(current_device());
}

TEST_CASE("a norm compiles with NVRTC, and does not spill") {
  const Target target = Target::named("H100");
  for (const NormOptions& options : awkward_norms()) {
    const NormProblem problem(options);
    const Recipe recipe = problem.recipe(problem.candidates(target).front(), target);
    CHECK_THAT(Nvrtc::newest().compile(recipe.steps.front().kernel, target).flaw, no_fault());
  }
}

TEST_CASE("a norm names what is wrong with its options or its call") {
  CHECK_THROWS_WITH(Norm({.features = 12}), contains("a multiple of 8"));
  CHECK_THROWS_WITH(Norm({.features = 8, .codes = "int4"}), contains("not 'int4'"));
  alignas(16) std::array<float, 16> memory{};
  float* const at = memory.data();
  const auto run = [](const std::string& codes, const NormCall& call) {
    NormOp({.features = 8, .codes = codes}).run(lasting_emulator(), call);
  };
  CHECK_THROWS_WITH(run("none", {.x = at, .m = 1}), contains("y is null"));
  CHECK_THROWS_WITH(run("none", {.x = at, .y = at, .m = 1, .weight = at + 1}), contains("weight is not aligned"));
  CHECK_THROWS_WITH(run("none", {.x = at, .y = at, .m = 1, .codes = at}), contains("the norm makes none"));
  CHECK_THROWS_WITH(run("none", {.x = at, .y = at, .m = 1, .sum = at}), contains("y is sum"));
  CHECK_THROWS_WITH(run("int8", {.x = at, .m = 1, .codes = at}), contains("scales is null"));
  CHECK_THROWS_WITH(run("int8", {.x = at, .m = 1, .codes = at, .y_scale = at}), contains("only for fp8"));
}

}  // namespace nmgen
