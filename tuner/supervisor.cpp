#include "tuner/supervisor.hpp"

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <thread>

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr std::chrono::milliseconds poll_interval(10);

/// So many crashes on one problem point to the GPU, not to the candidates.
constexpr int most_crashes = 8;

class SharedText {
 public:
  void set(std::string_view text) { size_ = text.copy(letters_.data(), letters_.size()); }
  std::string get() const { return {letters_.data(), size_}; }

 private:
  std::array<char, 4096> letters_{};
  size_t size_ = 0;
};

constexpr std::array identity = {&Trial::gpu,    &Trial::problem, &Trial::family,
                                 &Trial::tiling, &Trial::kernel,  &Trial::software};

/// Memory that both processes see. The parent reads the texts only once the child is gone.
struct Noticeboard {
  std::atomic<int64_t> running = 0;  ///< The number of the announcement, or zero between candidates.
  int64_t announcements = 0;
  std::array<SharedText, identity.size()> candidate;
  SharedText error;

  void announce(const Trial* trial) {
    running = 0;
    if (trial == nullptr) return;
    for (size_t i = 0; i < identity.size(); ++i) candidate[i].set(trial->*identity[i]);
    running = ++announcements;
  }

  Trial crashed(std::string cause) const {
    Trial trial{.outcome = Outcome::crashed, .detail = std::move(cause)};
    for (size_t i = 0; i < identity.size(); ++i) trial.*identity[i] = candidate[i].get();
    return trial;
  }
};

std::shared_ptr<Noticeboard> shared_noticeboard() {
  void* memory = mmap(nullptr, sizeof(Noticeboard), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("cannot share memory with the search: {}", std::strerror(errno));
  return {new (memory) Noticeboard, [](Noticeboard* board) { munmap(board, sizeof(Noticeboard)); }};
}

[[noreturn]] void be_child(const std::function<void(const Announce&)>& work, Noticeboard& board) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work([&](const Trial* trial) { board.announce(trial); });
    if (std::fflush(stdout) != 0) fail("cannot write the results to stdout");
  } catch (const std::exception& error) {
    if (dynamic_cast<const DeviceFault*>(&error) == nullptr) board.announce(nullptr);  // No fault of a candidate.
    board.error.set(error.what());
    _exit(1);
  }
  _exit(0);  // The parent's exit handlers are not ours to run.
}

/// Why the child failed, or nothing if it did not.
std::string await(pid_t child, const Noticeboard& board, std::chrono::milliseconds patience) {
  int status = 0;
  // Polls are counted, not the time: a search that the user suspends has not hung.
  int64_t watched = 0;
  std::chrono::milliseconds waited(0);
  while (waitpid(child, &status, WNOHANG) == 0) {
    const int64_t running = board.running;
    waited = running != 0 && running == watched ? waited + poll_interval : std::chrono::milliseconds(0);
    watched = running;
    if (waited > patience) {
      kill(child, SIGKILL);
      waitpid(child, &status, 0);
      return fmt::format("it was still running after {:g} s", std::chrono::duration<double>(patience).count());
    }
    std::this_thread::sleep_for(poll_interval);
  }
  if (WIFSIGNALED(status)) return fmt::format("the search was ended by a signal: {}", strsignal(WTERMSIG(status)));
  if (WEXITSTATUS(status) == 0) return {};
  const std::string error = board.error.get();
  return error.empty() ? fmt::format("the search exited with status {}", WEXITSTATUS(status)) : error;
}

}  // namespace

void supervise(const std::function<void(const Announce&)>& work, const std::function<void(const Trial&)>& on_crash,
               std::chrono::milliseconds patience) {
  std::signal(SIGCHLD, SIG_DFL);       // If it is ignored, a child leaves no exit status.
  std::map<std::string, int> crashes;  // By problem.
  while (true) {
    const auto board = shared_noticeboard();
    std::fflush(nullptr);  // Or the child would print what is buffered again.
    const pid_t child = fork();
    if (child < 0) fail("cannot start the search: {}", std::strerror(errno));
    if (child == 0) be_child(work, *board);

    std::string cause = await(child, *board, patience);
    if (cause.empty()) return;
    if (board->running == 0) throw Error(cause);
    const Trial trial = board->crashed(std::move(cause));
    on_crash(trial);
    if (++crashes[trial.problem] == most_crashes) {
      fail(
          "{} candidates crashed on {}, so the GPU may be at fault; if it was, `nmgen db prune --crashed` forgets "
          "them, and if not, tune again to go on",
          most_crashes, trial.problem);
    }
  }
}

}  // namespace nmgen
