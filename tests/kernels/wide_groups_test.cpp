// Patterns that the sweep never draws, in the families that read parts of a record.
#include <array>

#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"

namespace nmgen {
namespace {

constexpr std::array patterns = {"8:32/8x8", "16:64/4x4", "8:32/64x64", "3:32/16x12", "7:48/6x5",
                                 "1:64/2x3", "2:5/1x127", "33:64/1x6",  "63:64/2x4",  "3:32/32x1"};

void check_patterns(Device& device) {
  Random random(device.target().arch);
  std::vector<KernelCase> cases;
  for (int turn = 0; turn < sweep_factor(); ++turn) {
    for (const char* pattern : patterns) {
      for (const char* family : {"condensed", "grains"}) {
        const Wanted wanted{one_of({"none", "none", "none", "w4a16", "w8a16-int8"}, random), Pattern::parse(pattern)};
        if (auto drawn = draw_case(family, device.target(), wanted, random)) cases.push_back(*std::move(drawn));
      }
    }
  }
  REQUIRE(cases.size() > patterns.size());
  check_cases(device, cases);
}

}  // namespace

TEST_CASE("wide and odd grains match the reference on the emulator") {
  emulator::EmulatedDevice device;
  check_patterns(device);
}

TEST_CASE("wide and odd grains match the reference on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_patterns(current_device());
}

TEST_CASE("no wide group is left to the plain family, at any batch size") {
  for (const char* arch : {"sm_86", "sm_90"}) {
    for (const char* pattern : patterns) {
      for (const int m : {1, 8, 16, 64, 128, 1024}) {
        const LinearProblem problem({{4096, 4096, DType::fp32, Pattern::parse(pattern), Quant{}}}, m);
        INFO(problem.key() << " on " << arch);
        CHECK(problem.candidates(Target::of_arch(arch)).front().family != "plain");
      }
    }
  }
}

}  // namespace nmgen
