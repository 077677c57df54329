#include "tests/emulator/emulated_device.hpp"

#include <algorithm>
#include <utility>

#include "support/errors.hpp"
#include "tests/emulator/box.hpp"
#include "tests/emulator/global_memory.hpp"
#include "tests/emulator/scheduler.hpp"

namespace nmgen::emulator {

class EmulatedDevice::EmulatedFunction : public Function {
 public:
  EmulatedFunction(EmulatedDevice& device, const Kernel& kernel, std::span<const std::byte> binary)
      : device_(device), kernel_(kernel), object_(std::make_shared<KernelObject>(kernel, binary)) {}

  const Kernel& kernel() const { return kernel_; }
  void launch(int64_t blocks, std::span<const std::byte> arguments, Stream stream) const override;

 private:
  EmulatedDevice& device_;
  Kernel kernel_;
  std::shared_ptr<const KernelObject> object_;
};

class EmulatedDevice::EmulatedRecording : public Recording {
 public:
  explicit EmulatedRecording(const EmulatedDevice& device) : device_(device) {}

  void capture(const EmulatedFunction& function, int64_t blocks, std::span<const std::byte> arguments) {
    launches_.push_back({function, blocks, {arguments.begin(), arguments.end()}});
  }

  double time_microseconds() override {
    double total = 0;
    for (const auto& [function, blocks, arguments] : launches_) {
      if (!device_.scripted_time) function.launch(blocks, arguments, nullptr);
      total += device_.scripted_time ? device_.scripted_time(function.kernel()) : 1;
    }
    return total;
  }

 private:
  struct Captured {
    EmulatedFunction function;
    int64_t blocks;
    std::vector<std::byte> arguments;
  };

  const EmulatedDevice& device_;
  std::vector<Captured> launches_;
};

void EmulatedDevice::EmulatedFunction::launch(int64_t blocks, std::span<const std::byte> arguments,
                                              Stream stream) const {
  if (blocks == 0) return;
  const auto lock = lock_emulator();
  for (EmulatedRecording* recording : device_.capturing_) {
    if (recording == stream) return recording->capture(*this, blocks, arguments);
  }
  device_.launched_.push_back(kernel_.name);
  run_grid({kernel_, *object_, device_.target_, blocks, arguments, std::exchange(device_.pending_writes, {})},
           device_.random_);
}

EmulatedDevice::EmulatedDevice(Target target, uint64_t seed) : target_(std::move(target)), random_(seed) {}

std::vector<std::string> EmulatedDevice::launched() const {
  const auto lock = lock_emulator();
  return launched_;
}

std::unique_ptr<Function> EmulatedDevice::load(const Kernel& kernel, std::span<const std::byte> binary) {
  return std::make_unique<EmulatedFunction>(*this, kernel, binary);
}

EncodedTensorMap EmulatedDevice::encode(const TiledMatrix& matrix) const {
  if (!target_.has_clusters()) fail("cannot encode a tensor map: {} has no TMA", target_.arch_name());
  return encode_tensor_map(matrix);
}

std::shared_ptr<std::byte> EmulatedDevice::allocate(size_t bytes) { return allocate_global(bytes); }

void EmulatedDevice::upload(void* to, std::span<const std::byte> from) {
  const auto lock = lock_emulator();
  check_global("an upload", to, from.size());
  std::ranges::copy(from, static_cast<std::byte*>(to));
}

void EmulatedDevice::download_after(Stream /*stream*/, std::span<std::byte> to, const void* from) {
  const auto lock = lock_emulator();
  check_global("a download", from, to.size());
  std::copy_n(static_cast<const std::byte*>(from), to.size(), to.begin());
}

void EmulatedDevice::copy(void* to, const void* from, size_t bytes) {
  const auto lock = lock_emulator();
  check_global("a copy's source", from, bytes);
  check_global("a copy's destination", to, bytes);
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void EmulatedDevice::fill(void* to, std::byte value, size_t bytes) {
  const auto lock = lock_emulator();
  check_global("a fill", to, bytes);
  std::fill_n(static_cast<std::byte*>(to), bytes, value);
}

std::unique_ptr<Recording> EmulatedDevice::record(const std::function<void(Stream)>& work) {
  auto recording = std::make_unique<EmulatedRecording>(*this);
  const auto end_capture = [this](EmulatedRecording* stream) {
    const auto lock = lock_emulator();
    std::erase(capturing_, stream);
  };
  const std::unique_ptr<EmulatedRecording, decltype(end_capture)> stream(recording.get(), end_capture);
  {
    const auto lock = lock_emulator();
    capturing_.push_back(stream.get());
  }
  work(stream.get());
  return recording;
}

}  // namespace nmgen::emulator
