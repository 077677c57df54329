#include "tuner/stopwatch.hpp"

#include <algorithm>
#include <cmath>

#include "base.cuh"
#include "generator/source.hpp"
#include "support/integers.hpp"

namespace nmgen {

int64_t cold_rotation_bytes(const Device& device) { return 4 * device.l2_bytes(); }

int copies_for(int64_t bytes, int64_t rotation_bytes) {
  return static_cast<int>(std::clamp<int64_t>(ceil_div(rotation_bytes, bytes), 1, 512));
}

std::unique_ptr<Function> load_reader(Device& device, int threads, int loads) {
  const Instantiation code{.name = "nmgen_read_only",
                           .function = "read_only",
                           .arguments = "ReadOnlyArguments",
                           .includes = {"read_only.cuh"},
                           .threads = threads,
                           .constants = {{"loads", loads}}};
  const Kernel kernel = code.kernel();
  return device.load(kernel, device.compiler().compile(kernel, device.target()).binary);
}

Spacer::Spacer(Device& device) : function_(load_reader(device, kernels::warp_size, 1)) {
  constexpr int launches = 256;
  constexpr int laps = 31;
  Stopwatch stopwatch(device, {launches, [this](int /*copy*/, Stream stream) { launch(stream); }}, 0, nullptr);
  for (int lap = 0; lap < laps; ++lap) stopwatch.lap();
  microseconds_ = stopwatch.median_microseconds();
}

void Spacer::launch(Stream stream) const {
  const kernels::ReadOnlyArguments nothing{};
  function_->launch(1, std::as_bytes(std::span(&nothing, 1)), stream);
}

Stopwatch::Stopwatch(Device& device, const Contestant& contestant, double least_microseconds, const Spacer* spacer)
    : spacer_microseconds_(spacer != nullptr ? spacer->microseconds() : 0) {
  const auto record_and_warm_up = [&](int rotations) {
    runs_ = rotations * contestant.copies;
    recording_ = device.record([&](Stream stream) {
      for (int i = 0; i < runs_; ++i) {
        if (spacer != nullptr) spacer->launch(stream);
        contestant.run(i % contestant.copies, stream);
      }
    });
    const double microseconds = recording_->time_microseconds();
    warm_up_microseconds_ = per_run(microseconds);
    return microseconds;
  };
  constexpr double most_rotations = 256;
  const double rotation = record_and_warm_up(1);
  if (rotation < least_microseconds) {
    record_and_warm_up(static_cast<int>(std::min(most_rotations, std::ceil(least_microseconds / rotation))));
  }
}

/// Another process on the GPU may have slowed the spacer while it was timed alone.
double Stopwatch::per_run(double microseconds) const {
  const double with_spacer = microseconds / runs_;
  return std::max(with_spacer - spacer_microseconds_, with_spacer / 4);
}

void Stopwatch::lap() {
  const double microseconds = per_run(recording_->time_microseconds());
  laps_.insert(std::ranges::upper_bound(laps_, microseconds), microseconds);
}

double Stopwatch::median_microseconds() const { return laps_.at(laps_.size() / 2); }

double Stopwatch::fastest_microseconds() const { return std::min(warm_up_microseconds_, laps_.at(0)); }

}  // namespace nmgen
