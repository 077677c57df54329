#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"

namespace nmgen {

TEST_CASE("rows that would leave a wave nearly empty go to a second launch") {
  emulator::EmulatedDevice device;
  Target target = device.target();
  target.multiprocessors = 4;
  const auto [m, has_tail] = GENERATE(std::pair(1030, true), std::pair(2040, false));
  const Quant quant = Quant::parse(GENERATE("none", "w8a8-int8,outliers=4"), DType::bf16);
  const LinearProblem problem({128, quant.is_none() ? 1024 : 2048, DType::bf16, Pattern::parse("2:4"), quant}, m);
  KernelCase tested = fixed_case(problem, m, target, "warpgroup",
                                 {{"token_tile", 256}, {"warpgroups", 2}, {"row_peers", 1}, {"token_peers", 1}});
  tested.residual = Residual::separate;
  tested.x = {1, 0};
  tested.y = {8, 8};
  CHECK(CaseRunner(device, {&tested, 1}).fault(tested) == "");  // NOLINT(readability-container-size-empty)
  CHECK(device.launched().back().ends_with("_tail") == has_tail);
}

}  // namespace nmgen
