// The sweep is worth only what it can catch, so each of these breaks a real kernel and expects it to notice.
#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"

namespace nmgen {
namespace {

struct Plant {
  std::string_view file;
  std::string_view right;
  std::string_view wrong;
};

/// What the emulator or the comparison finds in a case that passes without the plant.
std::string fault_with(const Plant& plant, const KernelCase& tested) {
  emulator::EmulatedDevice device;
  REQUIRE_THAT(CaseRunner(device, {&tested, 1}).fault(tested), no_fault());
  device.tamper = [&](const Kernel&, std::string_view name, std::string text) {
    if (name != plant.file) return text;
    const size_t at = text.find(plant.right);
    if (at == std::string::npos) fail("{} no longer says: {}", plant.file, plant.right);
    return text.replace(at, plant.right.size(), plant.wrong);
  };
  try {
    return CaseRunner(device, {&tested, 1}).fault(tested);
  } catch (const DeviceFault& fault) {
    return fault.what();
  }
}

KernelCase decode_case() {
  const LinearProblem problem({{40, 1024, DType::bf16, {2, 4}}}, 5);
  return fixed_case(problem, 5, Target::named("H100"), "decode",
                    {{"row_tile", 32}, {"warps", 4}, {"depth", 2}, {"split", 1}});
}

}  // namespace

TEST_CASE("one wrong metadata bit fails") {
  const Plant plant{"linear/atoms/atom_weights.cuh", "return atom;",
                    "if (lane == 5) atom.metadata[0] ^= 1; return atom;"};
  CHECK_THAT(fault_with(plant, decode_case()), contains("wanted"));
}

TEST_CASE("a missing barrier fails") {
  const Plant plant{"linear/sliced_tile.cuh", "ptx::sync_block();", ""};
  CHECK_THAT(fault_with(plant, decode_case()), contains("wanted") || contains("different bits"));
}

TEST_CASE("a copy that is not waited for fails") {
  const Plant plant{"linear/decode.cuh", "wait_for_copies<Config::depth - 1>", "wait_for_copies<Config::depth>"};
  CHECK_THAT(fault_with(plant, decode_case()), contains("in flight"));
}

TEST_CASE("a read of weights before the previous kernel has ended fails, unless they are constant") {
  const Plant plant{"linear/sliced_tile.cuh", "if (!arguments_.constant_weights)", "if (false)"};
  KernelCase tested = decode_case();
  CHECK_THAT(fault_with(plant, tested), contains("what the previous kernel writes"));
  tested.constant_weights = true;
  CHECK_THAT(fault_with(plant, tested), no_fault());
}

TEST_CASE("a read past the last row of x fails, though its sums are never stored") {
  const Plant plant{"linear/x_tile.cuh", "token < tokens_", "token <= tokens_"};
  CHECK_THAT(fault_with(plant, decode_case()), contains("allocation"));
}

TEST_CASE("a read past the last row of the weight fails") {
  const Plant plant{"linear/decode.cuh", "+ i < strip_count", "+ i <= strip_count"};
  CHECK_THAT(fault_with(plant, decode_case()), contains("allocation"));
}

}  // namespace nmgen
