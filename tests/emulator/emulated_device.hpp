#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/device.hpp"
#include "support/random.hpp"
#include "tests/emulator/host_compiler.hpp"

namespace nmgen::emulator {

/// Runs kernels on the CPU. A launch is complete when it returns, and throws a DeviceFault for what a GPU might hide.
/// The device stays usable after one. It must outlive its functions and recordings.
class EmulatedDevice : public Device {
 public:
  /// `seed` decides the order of clusters, warps and lanes.
  explicit EmulatedDevice(Target target = Target::named("H100"), uint64_t seed = 1);

  /// If set, a Recording runs nothing: its time is the sum of this over the launches that it captured. Otherwise it
  /// runs them, and reports 1 µs for each.
  std::function<double(const Kernel&)> scripted_time;

  /// If set, rewrites the generated source and each template before they are compiled, to plant a fault.
  Tamper tamper;

  /// What the kernel before the next launch writes. If that launch overlaps, reading there before its wait is a fault.
  std::vector<std::span<const std::byte>> pending_writes;

  /// Calls of `compiler().compile`, whether or not the disk cache had the result.
  int compilations() const { return compiler_.compilations(); }

  /// The names of the kernels that were run, in order.
  std::vector<std::string> launched() const;

  const Target& target() const override { return target_; }
  const Compiler& compiler() const override { return compiler_; }
  std::string software() const override { return compiler_.version(); }

  /// Small, so that the tuner makes few copies of a weight.
  int64_t l2_bytes() const override { return 4096; }

  std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) override;
  EncodedTensorMap encode(const TiledMatrix& matrix) const override;
  std::shared_ptr<std::byte> allocate(size_t bytes) override;
  void upload(void* to, std::span<const std::byte> from) override;
  void download_after(Stream stream, std::span<std::byte> to, const void* from) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void fill(void* to, std::byte value, size_t bytes) override;
  void wait_for(Stream /*stream*/) override {}
  void synchronize() override {}
  std::unique_ptr<Recording> record(const std::function<void(Stream)>& work) override;

 private:
  class EmulatedFunction;
  class EmulatedRecording;

  Target target_;
  HostCompiler compiler_{tamper};

  // These are guarded by the emulator's lock.
  Random random_;
  std::vector<std::string> launched_;
  std::vector<EmulatedRecording*> capturing_;  ///< Each is its own stream.
};

}  // namespace nmgen::emulator
