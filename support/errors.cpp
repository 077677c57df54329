#include "support/errors.hpp"

#include <mutex>

namespace nmgen {
namespace {

std::mutex handler_mutex;
std::function<void(std::string_view)> warning_handler;

}  // namespace

void set_warning_handler(std::function<void(std::string_view)> handler) {
  const std::lock_guard lock(handler_mutex);
  warning_handler = std::move(handler);
}

void warn(std::string_view message) {
  std::unique_lock lock(handler_mutex);
  const auto handler = warning_handler;
  lock.unlock();
  if (handler) handler(message);
}

}  // namespace nmgen
