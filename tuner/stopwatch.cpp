#include "tuner/stopwatch.hpp"

#include <algorithm>
#include <cmath>

#include "support/integers.hpp"

namespace nmgen {

int64_t cold_rotation_bytes(const Device& device) { return 4 * device.l2_bytes(); }

int copies_for(int64_t bytes, int64_t rotation_bytes) {
  return static_cast<int>(std::clamp<int64_t>(ceil_div(rotation_bytes, bytes), 1, 512));
}

Stopwatch::Stopwatch(Device& device, const Contestant& contestant, double least_microseconds) {
  const auto record_and_warm_up = [&](int rotations) {
    runs_ = rotations * contestant.copies;
    recording_ = device.record([&](Stream stream) {
      for (int i = 0; i < runs_; ++i) contestant.run(i % contestant.copies, stream);
    });
    const double microseconds = recording_->time_microseconds();
    warm_up_microseconds_ = microseconds / runs_;
    return microseconds;
  };
  constexpr double most_rotations = 256;
  const double rotation = record_and_warm_up(1);
  if (rotation < least_microseconds) {
    record_and_warm_up(static_cast<int>(std::min(most_rotations, std::ceil(least_microseconds / rotation))));
  }
}

void Stopwatch::lap() {
  const double microseconds = recording_->time_microseconds() / runs_;
  laps_.insert(std::ranges::upper_bound(laps_, microseconds), microseconds);
}

double Stopwatch::median_microseconds() const { return laps_.at(laps_.size() / 2); }

double Stopwatch::fastest_microseconds() const { return std::min(warm_up_microseconds_, laps_.at(0)); }

}  // namespace nmgen
