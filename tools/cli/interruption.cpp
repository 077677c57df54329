#include "tools/cli/interruption.hpp"

#include <atomic>

#include "support/errors.hpp"

namespace nmgen {
namespace {

std::atomic<int> received = 0;

}  // namespace

DeferredInterruption::DeferredInterruption() {
  for (size_t i = 0; i < signals.size(); ++i) {
    struct sigaction action {};
    action.sa_handler = [](int signal) { received = signal; };
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    // Past a limit on the size of files, the write then fails as it does on a full disk.
    if (signals[i] == SIGXFSZ) action.sa_handler = SIG_IGN;
    sigaction(signals[i], nullptr, &previous_[i]);
    if (previous_[i].sa_handler != SIG_IGN) sigaction(signals[i], &action, nullptr);  // As under nohup.
  }
}

DeferredInterruption::~DeferredInterruption() {
  for (size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], &previous_[i], nullptr);
  if (received != 0) std::raise(received);
}

Progress DeferredInterruption::watching(Progress progress) {
  return [progress = std::move(progress)](std::string_view stage, int64_t done, int64_t total) {
    if (received != 0) fail("interrupted");
    progress(stage, done, total);
  };
}

}  // namespace nmgen
