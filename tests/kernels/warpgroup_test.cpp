// The warpgroup family's ways of feeding and dividing a tile, which the sweep's small shapes seldom reach.
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/kernels/kernel_case.hpp"
#include "tests/support/catch.hpp"

namespace nmgen {
namespace {

void check_ways(Device& device) {
  Target few = device.target();
  few.multiprocessors = 2;  // So that a block has several tiles.
  std::vector<KernelCase> cases;
  const auto add = [&](const Target& target, int64_t m, int64_t k, const char* pattern, const char* quant,
                       const std::vector<std::pair<std::string_view, int>>& choices) {
    const WeightInfo weight{330, k, DType::bf16, Pattern::parse(pattern), Quant::parse(quant, DType::bf16)};
    cases.push_back(fixed_case({{weight}, m}, m, target, "warpgroup", choices));
  };
  add(few, 300, 1000, "2:5/64x64", "none", {{"warpgroups", 2}, {"token_tile", 128}});
  add(few, 380, 1024, "1:4/128x64", "none", {{"warpgroups", 3}, {"token_tile", 192}});
  add(few, 100, 2048, "2:8/64x128", "w8a8-int8", {{"warpgroups", 2}});
  add(few, 300, 1500, "8:32/64x1", "none", {{"token_tile", 192}, {"token_peers", 2}});
  add(few, 100, 1024, "2:8/64x16", "w8a8-int8", {});
  add(device.target(), 50, 2048, "16:32", "none", {{"turns", 4}, {"split", 2}});
  add(device.target(), 64, 1024, "2:8", "none", {{"turns", 2}, {"warpgroups", 2}, {"split", 1}});
  add(device.target(), 1, 3072, "2:4", "w4a8-fp8", {{"turns", 4}, {"split", 2}});
  add(device.target(), 30, 1536, "2:4", "w4a8-int8", {{"turns", 2}, {"split", 1}});
  check_cases(device, cases);
}

}  // namespace

TEST_CASE("warpgroups that skip, gather and take turns match the reference on the emulator") {
  emulator::EmulatedDevice device(Target::named("H100"));
  check_ways(device);
}

TEST_CASE("warpgroups that skip, gather and take turns match the reference on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  if (current_device().target().arch != 90) return skip("no Hopper");
  check_ways(current_device());
}

}  // namespace nmgen
