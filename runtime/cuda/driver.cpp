#include "runtime/cuda/driver.hpp"

#include <utility>

#include "runtime/device.hpp"
#include "support/errors.hpp"

namespace nmgen::cuda {
namespace {

constexpr std::string_view without_gpu =
    "`nmgen doctor` shows what is installed, and `nmgen compile` builds kernels without a GPU";

std::string describe(const Driver& api, Status status) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (!api.error_name(status.code, &name).ok() || !api.error_text(status.code, &text).ok()) {
    return fmt::format("{} failed with error {}", status.call, status.code);
  }
  return fmt::format("{} failed with {} ({})", status.call, name, text);
}

Driver open_driver() {
  auto library = NvidiaLibrary::open("libcuda.so.1");
  if (!library) fail("no NVIDIA driver was found (libcuda.so.1). {}", without_gpu);
  Driver api{std::move(*library)};
  const auto status = api.init(0);
  if (Result{status.code} == Result::no_device) {
    fail("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES. {}", without_gpu);
  }
  if (!status.ok()) fail("the NVIDIA driver did not start: {}. {}", describe(api, status), without_gpu);
  return api;
}

/// After one of these, every call in the process fails the same way.
bool is_sticky(Result result) {
  switch (result) {
    case Result::ecc_uncorrectable:
    case Result::illegal_address:
    case Result::launch_timeout:
    case Result::assertion:
    case Result::hardware_stack_error:
    case Result::illegal_instruction:
    case Result::misaligned_address:
    case Result::invalid_address_space:
    case Result::invalid_pc:
    case Result::launch_failed:
      return true;
    default:
      return false;
  }
}

}  // namespace

const Driver& driver() {
  static const auto& opened = *new Driver(open_driver());  // Never destroyed: other statics' destructors call it.
  return opened;
}

void throw_error(Status status) {
  const Result result{status.code};
  const auto message = describe(driver(), status);
  if (is_sticky(result)) throw DeviceFault(message);
  if (result == Result::invalid_context || result == Result::context_is_destroyed) {
    fail("this thread has no current CUDA context: make an nmgen::Context, or call cudaSetDevice, first. {}", message);
  }
  throw Error(message);
}

ContextId current_context_id() {
  ContextId id = 0;
  check(driver().context_id(nullptr, &id));
  return id;
}

void ContextResources::require_current() const {
  if (current_context_id() != id_) fail("a device was used while another CUDA context was current on this thread");
}

void ContextResources::release_dropped() {
  std::unique_lock lock(mutex_);
  const auto releases = std::exchange(dropped_, {});
  lock.unlock();  // Freeing memory waits for the GPU.
  for (const auto& release : releases) release();
}

bool ContextResources::is_current() const {
  ContextId current = 0;
  return driver().context_id(nullptr, &current).ok() && current == id_;
}

void ContextResources::drop(std::function<void()> release) {
  if (is_current()) return release();
  const std::lock_guard lock(mutex_);
  dropped_.push_back(std::move(release));
}

}  // namespace nmgen::cuda
