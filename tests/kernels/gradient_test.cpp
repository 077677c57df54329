#include "generator/linear/gradient.hpp"

#include "compress/compress.hpp"
#include "formats/weight/packing.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "reference/random_weight.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/gradient_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/values.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

struct GradientCase {
  WeightInfo info;
  int64_t m;
  std::string_view family;
  std::string_view tiling;
  GradientRows rows = GradientRows::all;
  int64_t first_row = 0;
  int64_t columns = 0;  ///< Of dy. Zero takes all that there are.

  GradientProblem problem() const { return {info, rows, m}; }

  Recipe recipe(const Target& target) const {
    return problem().recipe(problem().find(family, tiling, target).value(), target);
  }
};

WeightInfo layer(int64_t n, int64_t k, DType dtype, std::string_view pattern, std::string_view quant = "none",
                 bool permuted = false) {
  return {n, k, dtype, Pattern::parse(pattern), Quant::parse(quant, dtype), permuted};
}

/// Every way to read a weight, every kind of scale, and the rows of a fusion's members, at sizes that fill no tile.
std::vector<GradientCase> gradient_cases() {
  using enum DType;
  using enum GradientRows;
  constexpr std::string_view hopper = "warpgroup_gradient", mma = "multistage_gradient", plain = "plain_gradient";
  return {
      {layer(605, 520, bf16, "2:4"), 70, hopper, "token_tile=32"},
      {layer(150, 523, fp16, "2:4"), 190, hopper, "row_peers=2 token_tile=176"},
      {layer(300, 264, bf16, "2:4"), 170, hopper, "token_peers=2 token_tile=160", even},
      {layer(300, 200, bf16, "2:4", "w4a16"), 20, hopper, "token_tile=32", odd},
      {layer(200, 300, fp16, "dense", "w4a16,group=32,zero-points,group-ids"), 9, hopper, "token_tile=32", all, 48, 83},
      {layer(70, 2200, bf16, "dense", "w4a16,group-ids"), 67, hopper, "token_tile=32"},
      {layer(200, 520, bf16, "dense", "w4a16"), 70, hopper, "token_tile=32", all, 16, 150},
      {layer(400, 300, bf16, "3:8"), 40, hopper, "token_tile=32"},
      {layer(200, 100, bf16, "2:5"), 9, hopper, "token_tile=32"},
      {layer(200, 300, bf16, "4:32/32x1"), 270, hopper, "row_peers=2 token_tile=256", all, 16, 150},
      {layer(300, 300, fp16, "4:8", "w4a16,group=32,zero-points"), 70, hopper, "token_tile=128", odd},
      {layer(150, 270, fp16, "1:4"), 5, mma, "token_tile=16", odd},
      {layer(200, 300, bf16, "60%"), 40, hopper, "token_tile=32", all, 16, 150},
      {layer(150, 300, bf16, "50%", "w8a8-fp8,block"), 5, mma, "token_tile=16", odd},
      {layer(150, 200, fp16, "3:8", "w8a16-int8,group=32"), 5, mma, "token_tile=16", all, 32, 101},
      {layer(200, 170, bf16, "50%"), 40, hopper, "token_tile=32", even},
      {layer(150, 131, bf16, "3:8", "w8a8-int8"), 5, mma, "token_tile=16"},
      {layer(70, 200, bf16, "2:4/1x2", "w4a16"), 5, mma, "token_tile=16"},
      {layer(70, 270, fp16, "2:8/4x2"), 5, mma, "token_tile=16"},
      {layer(70, 270, bf16, "20:64"), 5, mma, "token_tile=16"},
      {layer(70, 270, bf16, "1:4/1x16"), 5, mma, "token_tile=16"},
      {layer(100, 200, bf16, "3:8/48x1", "w8a8-int8"), 5, mma, "token_tile=16"},
      {layer(270, 140, bf16, "2:4", "none", true), 70, mma, "token_tile=64", all, 16, 210},
      {layer(150, 130, fp16, "2:4"), 5, mma, "token_tile=16", odd},
      {layer(70, 70, fp16, "dense"), 5, mma, "token_tile=16"},
      {layer(150, 200, bf16, "2:4", "w4a16,group=64,zero-points"), 5, mma, "token_tile=16"},
      {layer(150, 200, bf16, "dense", "w4a16"), 5, mma, "token_tile=16", even},
      {layer(150, 200, bf16, "2:4", "w8a16-int8,zero-points"), 5, mma, "token_tile=16"},
      {layer(300, 300, fp16, "dense", "w8a16-fp8,block"), 5, mma, "token_tile=16", odd},
      {layer(150, 200, bf16, "2:4", "w8a8-int8"), 5, mma, "token_tile=16", odd},
      {layer(150, 300, bf16, "dense", "w8a8-fp8,block"), 5, mma, "token_tile=16"},
      {layer(150, 200, fp16, "2:4", "w4a8-int8,group=32"), 5, mma, "token_tile=16"},
      {layer(150, 200, bf16, "dense", "w4a8-fp8"), 5, mma, "token_tile=16"},
      {layer(150, 200, bf16, "dense", "w4a8-int8"), 5, mma, "token_tile=16", odd},
      {layer(150, 200, bf16, "dense", "w4a16,channel"), 5, mma, "token_tile=16", all, 16, 100},
      {layer(150, 200, fp16, "2:4", "w8a16-int8,group=32,zero-points"), 5, mma, "token_tile=16", even},
      {layer(150, 201, bf16, "4:8", "w8a16-int8", true), 5, mma, "token_tile=16", even},
      {layer(100, 200, fp16, "1:4/32x16"), 5, mma, "token_tile=16"},
      {layer(70, 1100, bf16, "5:8/16x64"), 5, mma, "token_tile=16"},
      {layer(70, 700, bf16, "30:47/32x5"), 5, mma, "token_tile=16"},
      {layer(70, 700, fp16, "3:7/1x40", "w4a16,zero-points"), 5, mma, "token_tile=16", odd},
      {layer(70, 700, bf16, "33:64/1x6"), 5, mma, "token_tile=16"},
      {layer(70, 300, bf16, "2:4", "w4a16,group=32,group-ids"), 5, mma, "token_tile=16"},
      {layer(70, 300, bf16, "3:7", "w4a8-fp8"), 5, mma, "token_tile=16"},
      {layer(150, 300, bf16, "dense", "w4a16-nf4"), 40, hopper, "token_tile=32"},
      {layer(150, 200, bf16, "2:4", "w4a16-nvfp4"), 5, mma, "token_tile=16", odd},
      {layer(70, 200, fp16, "dense", "w3a16,group=32,zero-points,group-ids"), 5, mma, "token_tile=16"},
      {layer(70, 200, fp16, "2:4", "w4a8-mxfp4"), 5, mma, "token_tile=16"},
      {layer(70, 200, bf16, "dense", "w4a8-mxfp4"), 5, hopper, "token_tile=32"},
      {layer(150, 200, bf16, "dense", "w4a16,wide=10%"), 40, hopper, "token_tile=32", all, 64, 80},
      {layer(150, 200, fp16, "2:4", "w4a16,zero-points,wide=30%"), 5, mma, "token_tile=16", odd},
      {layer(70, 140, fp32, "3:8", "w5a16,group=32"), 9, plain, "token_tile=8"},
      {layer(70, 140, fp32, "dense"), 9, plain, "token_tile=8"},
      {layer(150, 131, fp32, "2:4", "none", true), 70, plain, "token_tile=64", all, 32, 101},
      {layer(150, 70, fp32, "3:8", "w4a16,group=32"), 9, plain, "token_tile=8", odd}};
}

/// Compares with float64 products of the dense weight. `run` is given the call.
void check_gradient(Device& device, const GradientCase& tested, const std::function<void(const GradientCall&)>& run) {
  const WeightInfo& info = tested.info;
  const int step = tested.problem().row_step();
  const int64_t first_row = tested.first_row + (tested.rows == GradientRows::odd ? 1 : 0);
  const int64_t columns = tested.columns > 0 ? tested.columns : info.n / step;
  const int64_t stride = round_up(columns, 8) + 8;
  const PackedWeight weight = random_weight(info, 1);
  const std::vector<float> dense = to_floats(unpack_weight(weight), info.dtype);
  std::vector<float> dy = random_rounded(tested.m * stride, info.dtype, 2);
  for (int64_t i = 0; i < std::ssize(dy); ++i) {
    if (i % stride >= columns) dy[i] = i % stride < stride - 8 ? 0 : NAN;
  }

  ExpectedTensor expected = ExpectedTensor::zeros(info.dtype, tested.m, info.k);
  for (int64_t i = 0; i < tested.m * info.k; ++i) {
    double sum = 0, magnitudes = 0;
    for (int64_t column = 0; column < columns; ++column) {
      const double term =
          double{dy[i / info.k * stride + column]} * dense[(first_row + column * step) * info.k + i % info.k];
      sum += term;
      magnitudes += std::abs(term);
    }
    // NF4's table is rounded too, and the terms' errors mostly cancel.
    expected.set(i, sum, (info.quant.weights == numbers::nf4 ? precision_of(info.dtype).ulp / 4 : 2e-6) * magnitudes);
  }

  const auto weights = uploaded(device, Layout::of({info})->write(weight));
  const auto given = uploaded(device, from_floats(dy, info.dtype));
  std::vector<std::byte> result(tested.m * info.dense_row_bytes(), poison);
  const auto dx = uploaded(device, result);
  run({weights.get(), given.get(), dx.get(), tested.m, columns, stride, first_row, step});
  device.download(result, dx.get());
  CHECK_THAT(expected.compare("dx", result).fault, no_fault());
}

/// The rows' 4-bit weights range from bf16's smallest normal numbers to its largest, and each token picks one row.
void check_extreme_scales(Device& device, const std::filesystem::path& database) {
  constexpr int n = 64;
  constexpr int k = 256;
  const std::vector<float> values = extreme_rows(n, k);
  std::vector<std::byte> bytes = from_floats(values, DType::bf16);
  const PackedWeight weight =
      pack_layer({.values = bytes.data(), .n = n, .k = k, .dtype = DType::bf16, .quant = "w4a16"}).weight;
  std::vector<float> identity(n * n);
  for (int token = 0; token < n; ++token) identity[token * n + token] = 1;

  const auto weights = uploaded(device, Layout::of({weight.info})->write(weight));
  const auto dy = uploaded(device, from_floats(identity, DType::bf16));
  const auto dx = uploaded(device, bytes);
  GradientOp op(weight.info, database);
  op.run(device, {weights.get(), dy.get(), dx.get(), n, n});
  device.download(bytes, dx.get());
  CHECK((to_floats(bytes, DType::bf16) == to_floats(unpack_weight(weight), DType::bf16)));
}

void check_gradients(Device& device) {
  const TemporaryFolder folder;
  OptionalCache cache(folder / "user.db", Database::Access::write, warn);
  Target target = device.target();
  target.multiprocessors = 2;  // So that a block has several tiles.
  std::vector<GradientCase> cases = gradient_cases();
  std::erase_if(cases, [&](const GradientCase& one) {
    return !one.problem().runs_on(target) || (one.family.starts_with("warpgroup") && !target.has_wgmma());
  });
  BinarySet binaries(device.compiler(), device.target());
  for (const GradientCase& tested : cases) binaries.need(tested.recipe(target), cache);
  binaries.compile_missing();
  for (const GradientCase& tested : cases) {
    INFO(tested.problem().key() << " " << tested.family << " " << tested.tiling);
    const Plan plan(device, tested.recipe(target), [&](const Kernel& kernel) {
      return device.load(kernel, binaries.binary(binaries.key_of(kernel)));
    });
    check_gradient(device, tested, [&](const GradientCall& call) { plan.run(bind(tested.info, call)); });
  }

  const GradientCase untuned{layer(300, 200, DType::bf16, "2:4", "w4a16"), 20, {}, {}, GradientRows::odd};
  GradientOp op(untuned.info, folder / "user.db");
  check_gradient(device, untuned, [&](const GradientCall& call) {
    op.run(device, call);
    GradientCall too_far = call;
    too_far.first_row += 16;
    CHECK_THROWS_WITH(op.run(device, too_far), contains("150 of a weight's 300 rows, from row 17"));
  });
  check_extreme_scales(device, folder / "user.db");
}

}  // namespace

TEST_CASE("the input's gradient matches float64 on the emulator") {
  static emulator::EmulatedDevice device(Target::named("H100"));  // An op's dispatcher lasts as long as the process.
  check_gradients(device);
}

TEST_CASE("the input's gradient matches float64 on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_gradients(current_device());
}

TEST_CASE("the gradient's default kernels compile with no flaw") {
  const auto check = [](std::string_view gpu, const WeightInfo& info, GradientRows rows) {
    const Target target = Target::named(gpu);
    const GradientProblem problem(info, rows, 4096);
    INFO(gpu << " " << problem.key());
    const Recipe recipe = problem.recipe(problem.candidates(target).front(), target);
    CHECK_THAT(Nvrtc::newest().compile(recipe.steps.front().kernel, target).flaw, no_fault());
  };
  check("H100", layer(4096, 14336, DType::bf16, "2:4"), GradientRows::all);
  check("H100", layer(28672, 4096, DType::bf16, "2:4", "w4a16"), GradientRows::odd);
  check("H100", layer(4096, 14336, DType::bf16, "dense", "w4a16"), GradientRows::all);
  check("H100", layer(4096, 4096, DType::bf16, "4:32/32x1"), GradientRows::all);
  check("H100", layer(4096, 4096, DType::bf16, "4:8", "w4a16"), GradientRows::all);
  check("H100", layer(4096, 4096, DType::bf16, "50%"), GradientRows::all);
  check("H100", layer(4096, 4096, DType::bf16, "50%", "w8a16-int8"), GradientRows::even);
  check("A100", layer(4096, 4096, DType::fp16, "2:4"), GradientRows::all);
  check("A100", layer(768, 768, DType::fp32, "2:4"), GradientRows::all);
}

}  // namespace nmgen
