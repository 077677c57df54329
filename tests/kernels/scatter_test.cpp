#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/scatter_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/values.hpp"
#include "tuner/workload.hpp"

namespace nmgen {
namespace {

/// The pieces go to every third place, backwards, and what lies between them must stay.
template <class Slot>
void check_scatter(Device& device, DType dtype, DType values_dtype, int piece) {
  const ScatterProblem problem(dtype, values_dtype, piece, sizeof(Slot) == 8);
  INFO(problem.key());
  constexpr int64_t pieces = 300;
  const std::vector<float> values = random_rounded(pieces * piece, values_dtype, 1);
  std::vector<float> expected = random_rounded(3 * pieces * piece, dtype, 2);
  std::vector<std::byte> layout = from_floats(expected, dtype);
  std::vector<Slot> slots;
  for (int64_t i = 0; i < pieces; ++i) {
    slots.push_back(static_cast<Slot>(3 * (pieces - 1 - i)));
    std::copy_n(values.begin() + i * piece, piece, expected.begin() + int64_t{slots.back()} * piece);
  }

  const auto given_values = uploaded(device, from_floats(values, values_dtype));
  const auto given_slots = uploaded(device, std::as_bytes(std::span(slots)));
  const auto given_layout = uploaded(device, layout);
  static const TemporaryFolder folder;
  ScatterOp(problem, folder / "user.db")
      .run(device, {given_values.get(), given_slots.get(), given_layout.get(), pieces});
  device.download(layout, given_layout.get());
  CHECK((layout == from_floats(expected, dtype)));
}

void check_scatters(Device& device) {
  using enum DType;
  check_scatter<int>(device, bf16, fp32, 8);
  check_scatter<int>(device, fp16, fp32, 1);
  check_scatter<int64_t>(device, fp16, fp16, 2);
  check_scatter<int>(device, fp32, fp32, 4);
}

}  // namespace

TEST_CASE("trained values are rounded into their slots on the emulator") {
  static emulator::EmulatedDevice device(Target::named("A100"));  // An op's dispatcher lasts as long as the process.
  check_scatters(device);
}

TEST_CASE("trained values are rounded into their slots on the GPU", "[gpu]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  check_scatters(current_device());
}

}  // namespace nmgen
