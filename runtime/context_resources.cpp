#include "runtime/context_resources.hpp"

#include <utility>

#include "support/errors.hpp"

namespace nmgen::cuda {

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
