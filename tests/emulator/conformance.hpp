// Runs one kernel on the emulator and on the GPU, so that a template and the emulator cannot share a mistake.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include <fmt/format.h>

#include "generator/compiler/nvrtc.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/emulator/tiny_kernel.hpp"
#include "tests/support/catch.hpp"

namespace nmgen::emulator {

enum class Needs { sm80, sm89, sm90, hopper };

struct GpuOutput {
  Words words;
  int arch;
};

inline Words run_emulated(const TinyKernel& tiny) {
  EmulatedDevice device;
  return tiny.run_on(device);
}

/// Without a GPU that can run the kernel, compiles it with NVRTC and records the test as skipped.
inline std::optional<GpuOutput> run_on_gpu(const TinyKernel& tiny, Needs needs) {
  if (has_gpu()) {
    const Context context;
    const int arch = current_device().target().arch;
    const int least_arch = needs == Needs::sm80 ? 80 : needs == Needs::sm89 ? 89 : 90;
    if (needs == Needs::hopper ? arch == 90 : arch >= least_arch) {
      return GpuOutput{tiny.run_on(current_device()), arch};
    }
  }
  const Compiled compiled =
      Nvrtc::newest().compile(tiny.kernel(), Target::named(needs == Needs::sm80 ? "A100" : "H100"));
  INFO(compiled.flaw);
  CHECK(compiled.flaw.empty());
  skip(has_gpu() ? "the GPU lacks these instructions" : "no GPU to compare the emulator with");
  return std::nullopt;
}

/// Fails with a count, and the first few that `describe` finds something to say about.
inline void check_each(size_t count, const std::function<std::optional<std::string>(int)>& describe) {
  constexpr int most_shown = 6;
  int mismatches = 0;
  std::string shown;
  for (size_t i = 0; i < count; ++i) {
    const auto mismatch = describe(static_cast<int>(i));
    if (mismatch && ++mismatches <= most_shown) shown += fmt::format("\noutput {}: {}", i, *mismatch);
  }
  INFO(mismatches << " of " << count << " outputs are wrong" << shown);
  CHECK(mismatches == 0);
}

/// The emulator and the GPU must both give exactly `expected`.
inline void check_conformance(TinyKernel tiny, Needs needs, const Words& expected) {
  tiny.output_words = expected.size();
  const auto check = [&](const char* device, const Words& output) {
    check_each(expected.size(), [&](int i) -> std::optional<std::string> {
      if (output[i] == expected[i]) return std::nullopt;
      return fmt::format("the {} gives {:#010x}, not {:#010x}; that input is {:#010x}", device, output[i], expected[i],
                         tiny.input[i % tiny.input.size()]);
    });
  };
  check("emulator", run_emulated(tiny));
  if (const auto gpu = run_on_gpu(tiny, needs)) check("GPU", gpu->words);
}

}  // namespace nmgen::emulator
