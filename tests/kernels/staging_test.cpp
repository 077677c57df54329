// The kernels that quantise or split x. The sweep checks them through y; these look at what it cannot see.
#include "generator/linear/staging.hpp"

#include <cmath>
#include <limits>

#include "compress/activations.hpp"
#include "formats/weight/codes.hpp"
#include "formats/weight/packed_weight.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "reference/linear.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/dispatcher.hpp"
#include "runtime/linear/linear_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

constexpr DType layer_dtype = DType::bf16;

WeightInfo info_of(int64_t n, int64_t k, std::string_view quant, bool permuted = false) {
  return {n, k, layer_dtype, {2, 4}, Quant::parse(quant, layer_dtype), permuted};
}

/// One call of a layer, with its operands on the device.
struct LayerCall {
  LayerCall(Device& on, const PackedWeight& weight, std::span<const float> x_values)
      : device(on),
        layer({weight}),
        m(std::ssize(x_values) / weight.info.k),
        problem(layer.op.problem(m)),
        weights(device.allocate(layer.device_bytes())),
        x(uploaded(device, from_floats(x_values, weight.info.dtype))),
        y(device.allocate(m * weight.info.n * size_of(weight.info.dtype))),
        workspace(device.allocate(problem.workspace_bytes(m))),
        launch(bind(problem, {.weights = weights.get(),
                              .x = x.get(),
                              .y = y.get(),
                              .m = m,
                              .workspace = workspace.get(),
                              .workspace_bytes = problem.workspace_bytes(m)})) {
    layer.load(device, weights.get());
  }

  std::vector<std::byte> read(const void* from, int64_t count) const {
    std::vector<std::byte> bytes(count);
    device.download(bytes, from);
    return bytes;
  }

  /// Runs only the steps before the product.
  kernels::LinearArguments stage() const {
    const Staging staging(problem.layout, Access::tensor);
    const Plan plan(device, {staging.steps()}, [&](const Kernel& kernel) {
      return std::shared_ptr(device.load(kernel, device.compiler().compile(kernel, device.target()).binary));
    });
    plan.run(launch);
    return staging.product_arguments(launch);
  }

  std::vector<float> run() const {
    Dispatcher dispatcher(device, {}, {});
    dispatcher.resolve(problem).plan.run(launch);
    const WeightInfo& info = problem.weight;
    return to_floats(read(y.get(), m * info.n * size_of(info.dtype)), info.dtype);
  }

  Device& device;
  LinearLayer layer;
  int64_t m;
  LinearProblem problem;
  std::shared_ptr<std::byte> weights, x, y, workspace;
  LinearLaunch launch;
};

/// An ordinary token, an empty one, one of ties to round, and one with more equal outliers than any quant keeps.
std::vector<float> awkward_tokens(int64_t k) {
  std::vector<float> x = random_floats(4 * k, 1);
  for (int64_t column = 0; column < k; ++column) {
    x[k + column] = 0;
    x[2 * k + column] = (column == 0 ? 127 : static_cast<float>(column % 250) - 124.5F) / 32;
    if (column % 3 == 2) x[3 * k + column] = column % 100 == 98 ? -90 : 50;
  }
  return to_floats(from_floats(x, layer_dtype), layer_dtype);
}

/// Rows that are aligned or not, permuted or not, of less than a warp's pieces, and too long for a block's registers.
std::vector<WeightInfo> awkward_layers() {
  return {info_of(2, 4096, "w8a8-int8"),
          info_of(2, 1003, "w8a8-fp8"),
          info_of(2, 5, "w8a8-int8,static"),
          info_of(2, 40008, "w8a8-fp8,static"),
          info_of(3, 331, "w8a8-int8,outliers=5"),
          info_of(2, 1032, "w4a8-fp8,outliers=64"),
          info_of(2, 1003, "w8a8-int8,static", true),
          info_of(2, 40008, "w8a8-fp8", true)};
}

void check_codes(Device& device) {
  for (const WeightInfo& info : awkward_layers()) {
    if (!can_run(device.target(), info.quant)) continue;
    const PackedWeight weight = random_weight(info, 1);
    const std::vector<float> x = awkward_tokens(info.k);
    const LayerCall call(device, weight, x);
    INFO(call.problem.key());
    const kernels::LinearArguments staged = call.stage();
    const QuantisedActivations wanted = quantise_activations(x, info.k, info.quant, input_scale_of(weight));
    CHECK(call.read(staged.x_scales, call.m * 4) == copy_of(std::as_bytes(std::span(wanted.scales))));

    const std::vector<std::byte> codes = call.read(staged.x, call.m * staged.x_stride);
    int64_t wrong_codes = 0;
    for (int64_t i = 0; i < std::ssize(codes); ++i) {
      const int64_t column = i % staged.x_stride;
      const std::byte code =
          column < info.k ? wanted.codes[i / staged.x_stride * info.k + callers_column(weight, column)] : std::byte{};
      wrong_codes += info.quant.activations->to_float(std::to_integer<uint32_t>(codes[i])) !=
                     info.quant.activations->to_float(std::to_integer<uint32_t>(code));
    }
    CHECK(wrong_codes == 0);
  }
}

void check_non_finite_tokens(Device& device) {
  constexpr int n = 16;
  constexpr int k = 128;
  std::vector<float> x = random_floats(4 * k, 1);
  x[3] = 40;  // With outliers, the infinity below then lies in one.
  x[k + 3] = -std::numeric_limits<float>::infinity();
  x[2 * k + 100] = std::numeric_limits<float>::quiet_NaN();
  for (const char* quant : {"w8a8-int8", "w8a8-int8,static", "w8a8-int8,outliers=4", "w8a8-fp8"}) {
    if (!can_run(device.target(), Quant::parse(quant, layer_dtype))) continue;
    INFO(quant);
    const std::vector<float> y = LayerCall(device, random_weight(info_of(n, k, quant), 1), x).run();
    std::vector<int> nans(4);
    for (size_t i = 0; i < y.size(); ++i) nans[i / n] += std::isnan(y[i]);
    CHECK(nans == std::vector{0, n, n, 0});
  }
}

}  // namespace

TEST_CASE("x gets the host's codes and scales on the emulator") {
  emulator::EmulatedDevice device;
  check_codes(device);
}

TEST_CASE("x gets the host's codes and scales on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_codes(current_device());
}

TEST_CASE("an infinity or a NaN makes its own token NaN, and no other, on the emulator") {
  emulator::EmulatedDevice device;
  check_non_finite_tokens(device);
}

TEST_CASE("an infinity or a NaN makes its own token NaN, and no other, on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_non_finite_tokens(current_device());
}

TEST_CASE("outliers rescue a layer that plain int8 ruins") {
  // As in large language models, a few columns are hundreds of times the rest. They take the whole range of int8.
  constexpr int n = 256;
  constexpr int k = 256;
  std::vector<float> x = random_floats(8 * k, 1);
  for (size_t first = 0; first < x.size(); first += k) x[first + 7] = x[first + 130] = 900;
  x = to_floats(from_floats(x, layer_dtype), layer_dtype);

  // The same weights meet exact x in the reference. Only the rows that are pruned in those columns count: in the others
  // the outliers' own products would hide what became of the rest.
  PackedWeight weight = random_weight(info_of(n, k, "w8a8-int8"), 1);
  const std::vector<float> dense = to_floats(unpack_weight(weight), layer_dtype);
  weight.info = info_of(n, k, "w8a16-int8");
  const std::vector<double> exact = linear_reference(weight, {.x = x}).values;
  emulator::EmulatedDevice device;
  const auto error_with = [&](std::string_view quant) {
    weight.info = info_of(n, k, quant);
    const std::vector<float> y = LayerCall(device, weight, x).run();
    double error_squares = 0;
    double value_squares = 0;
    for (size_t i = 0; i < y.size(); ++i) {
      if (dense[i % n * k + 7] != 0 || dense[i % n * k + 130] != 0) continue;
      error_squares += std::pow(y[i] - exact[i], 2);
      value_squares += std::pow(exact[i], 2);
    }
    return std::sqrt(error_squares / value_squares);
  };
  CHECK(error_with("w8a8-int8") > 0.9);
  CHECK(error_with("w8a8-int8,outliers") < 0.01);
}

TEST_CASE("the kernels that quantise x compile with NVRTC") {
  for (const WeightInfo& info : awkward_layers()) {
    const Target target = Target::of_arch(info.quant.activations == numbers::fp8 ? "sm_89" : "sm_80");
    for (const Step& step : Staging(Layout::of({info}), Access::tensor).steps()) {
      CHECK(!Nvrtc::newest().compile(step.kernel, target).binary.empty());
    }
  }
}

}  // namespace nmgen
