#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"

namespace nmgen {
namespace {

/// 1024 rows fill a wave. The test runs once with a quant and once without.
KernelCase case_in_waves(Target target, int64_t m) {
  target.multiprocessors = 4;
  const Quant quant = Quant::parse(GENERATE("none", "w8a8-int8,outliers=4"), DType::bf16);
  const LinearProblem problem({{128, quant.is_none() ? 1024 : 2048, DType::bf16, Pattern::parse("2:4"), quant}}, m);
  KernelCase tested = fixed_case(problem, m, target, "warpgroup",
                                 {{"token_tile", 256}, {"warpgroups", 2}, {"row_peers", 1}, {"token_peers", 1}});
  tested.residual = Residual::separate;
  tested.x = {1, 0};
  tested.y = {8, 8};
  return tested;
}

}  // namespace

TEST_CASE("rows that would leave a wave nearly empty go to a second launch") {
  emulator::EmulatedDevice device;
  const auto [m, has_tail] = GENERATE(std::pair(1030, true), std::pair(2040, false));
  check_cases(device, std::vector{case_in_waves(device.target(), m)});
  CHECK(device.launched().back().ends_with("_tail") == has_tail);
}

TEST_CASE("the rows of a second launch match the reference on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  if (current_device().target().arch != 90) return skip("no Hopper");
  check_cases(current_device(), std::vector{case_in_waves(current_device().target(), 1030)});
}

}  // namespace nmgen
