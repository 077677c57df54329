#include "tuner/floor.hpp"

#include <algorithm>
#include <limits>

#include "base.cuh"
#include "generator/source.hpp"
#include "support/integers.hpp"
#include "support/random.hpp"
#include "tuner/stopwatch.hpp"

namespace nmgen {

// These kernels measure the GPU and are no part of a model's plans, so they are neither cached nor forbidden by
// NMGEN_NO_COMPILE.
FloorMeter::FloorMeter(Device& device) : device_(device) {
  constexpr int threads = 256;
  for (const int loads : {2, 4, 8}) {
    const Instantiation code{.name = "nmgen_read_only",
                             .function = "read_only",
                             .arguments = "ReadOnlyArguments",
                             .includes = {"read_only.cuh"},
                             .threads = threads,
                             .constants = {{"loads", loads}}};
    const Kernel kernel = code.kernel();
    readers_.push_back(
        {device.load(kernel, device.compiler().compile(kernel, device.target()).binary), threads * loads});
  }
}

double FloorMeter::microseconds(int64_t bytes, int64_t rotation_bytes) const {
  const int64_t copy_bytes = round_up(bytes, 256);
  const int copies = copies_for(copy_bytes, rotation_bytes);
  const auto memory = device_.allocate(copies * copy_bytes + sizeof(kernels::u32));
  std::vector<uint64_t> noise(copy_bytes / sizeof(uint64_t));
  std::ranges::generate(noise, [random = Random(1)]() mutable { return random.bits(); });
  for (int copy = 0; copy < copies; ++copy) {
    device_.upload(memory.get() + copy * copy_bytes, std::as_bytes(std::span(noise)));
  }

  double fastest = std::numeric_limits<double>::infinity();
  for (const Reader& reader : readers_) {
    const auto read = [&](int copy, Stream stream) {
      const kernels::ReadOnlyArguments arguments{
          reinterpret_cast<const kernels::Words4*>(memory.get() + copy * copy_bytes),
          ceil_div(bytes, sizeof(kernels::Words4)),
          reinterpret_cast<kernels::u32*>(memory.get() + copies * copy_bytes)};
      reader.function->launch(ceil_div(arguments.count, reader.loads_per_block),
                              std::as_bytes(std::span(&arguments, 1)), stream);
    };
    Stopwatch stopwatch(device_, {copies, read}, 2000);
    for (int lap = 0; lap < 7; ++lap) stopwatch.lap();
    fastest = std::min(fastest, stopwatch.median_microseconds());
  }
  return fastest;
}

}  // namespace nmgen
