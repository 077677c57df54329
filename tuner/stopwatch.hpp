#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/device.hpp"

namespace nmgen {

/// Something to time, with several copies of its weights so that none is still in L2 when its turn comes again.
struct Contestant {
  int copies = 1;
  std::function<void(int copy, Stream)> run;
};

/// What the copies should total on this device: four times its L2.
int64_t cold_rotation_bytes(const Device& device);

/// How many copies of `bytes` fill `rotation_bytes`, within reason.
int copies_for(int64_t bytes, int64_t rotation_bytes);

/// A kernel that does nothing, and does not release its successor early. It stands for another library's kernel, which
/// is what most of a model's products follow.
class Spacer {
 public:
  explicit Spacer(Device& device);

  void launch(Stream stream) const;
  double microseconds() const { return microseconds_; }

 private:
  std::unique_ptr<Function> function_;
  double microseconds_ = 0;
};

/// The kernel of templates/read_only.cuh. It is no part of a model's plans, so it is neither cached nor forbidden by
/// NMGEN_NO_COMPILE.
std::unique_ptr<Function> load_reader(Device& device, int threads, int loads);

/// Times a graph that goes through all the copies, often enough to last `least_microseconds`. To compare contestants,
/// take their laps in turn: a GPU's speed drifts with its temperature.
class Stopwatch {
 public:
  /// Each run follows `spacer`, whose own time is taken off. Without one, they are back to back.
  Stopwatch(Device& device, const Contestant& contestant, double least_microseconds, const Spacer* spacer);

  void lap();

  /// For one run, over the laps so far.
  double median_microseconds() const;

  /// The same, but the warm-up counts too. No disturbance makes this too low.
  double fastest_microseconds() const;

 private:
  double per_run(double microseconds) const;

  std::unique_ptr<Recording> recording_;
  double spacer_microseconds_;
  int runs_ = 0;
  double warm_up_microseconds_ = 0;
  std::vector<double> laps_;
};

}  // namespace nmgen
