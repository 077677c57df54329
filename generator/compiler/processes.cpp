#include "generator/compiler/processes.hpp"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

struct Disconnected {};

/// One end of a socket. Both calls throw Disconnected if the other end is gone.
struct Channel {
  template <class Bytes>
  void send(const Bytes& message) const {
    const size_t size = message.size();
    transfer(::send, reinterpret_cast<const char*>(&size), sizeof(size));
    transfer(::send, reinterpret_cast<const char*>(message.data()), size);
  }

  template <class Bytes = std::string>
  Bytes receive() const {
    size_t size = 0;
    transfer(recv, reinterpret_cast<char*>(&size), sizeof(size));
    Bytes message(size, {});
    transfer(recv, reinterpret_cast<char*>(message.data()), size);
    return message;
  }

  void transfer(auto call, auto* bytes, size_t size) const {
    for (size_t done = 0; done < size;) {
      const ssize_t moved = TEMP_FAILURE_RETRY(call(socket, bytes + done, size - done, MSG_NOSIGNAL));
      if (moved <= 0) throw Disconnected{};
      done += moved;
    }
  }

  int socket = -1;
};

/// The answer to each request is a binary and its flaw, or no binary and the compiler's error.
[[noreturn]] void serve(const Compiler& compiler, Channel channel) {
  try {
    while (true) {
      const Kernel kernel{channel.receive(), channel.receive()};
      const Target target{channel.receive(), std::stoi(channel.receive()), std::stoi(channel.receive())};
      const Compiled compiled = compiler.try_compile(kernel, target);
      channel.send(compiled.binary);
      channel.send(compiled.flaw);
    }
  } catch (...) {
    _exit(0);  // The parent's exit handlers are not ours to run.
  }
}

}  // namespace

class CompilerProcesses::Process {
 public:
  explicit Process(const Compiler& compiler) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail("cannot connect to a compiler process: {}", std::strerror(errno));
    }
    id_ = fork();
    if (id_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      close(ends[0]);
      serve(compiler, {ends[1]});
    }
    close(ends[1]);
    channel_ = {ends[0]};  // If the fork failed, this is a process that has died.
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  ~Process() {
    shutdown(channel_.socket, SHUT_RDWR);  // Closing is not enough, since later processes hold this end too.
    close(channel_.socket);
    if (id_ > 0) waitpid(id_, nullptr, 0);
  }

  Compiled compile(const Kernel& kernel, const Target& target) const {
    for (const std::string& field : {kernel.name, kernel.source, target.gpu, std::to_string(target.arch),
                                     std::to_string(target.multiprocessors)}) {
      channel_.send(field);
    }
    Compiled compiled{channel_.receive<std::vector<std::byte>>(), channel_.receive()};
    if (compiled.binary.empty()) throw Error(compiled.flaw);
    return compiled;
  }

 private:
  pid_t id_ = -1;
  Channel channel_;
};

CompilerProcesses::CompilerProcesses(const Compiler& compiler) : compiler_(compiler) {
  idle_.resize(std::min(core_count(), most_compilations));
  for (auto& process : idle_) process = std::make_unique<Process>(compiler);
}

CompilerProcesses::~CompilerProcesses() = default;

Compiled CompilerProcesses::compile(const Kernel& kernel, const Target& target) const {
  const std::shared_ptr<Process> process = borrow();
  try {
    return process->compile(kernel, target);
  } catch (const Disconnected&) {
    return compiler_.compile(kernel, target);
  }
}

/// It is idle again once the pointer is dropped.
std::shared_ptr<CompilerProcesses::Process> CompilerProcesses::borrow() const {
  std::unique_lock lock(mutex_);
  has_idle_.wait(lock, [&] { return !idle_.empty(); });
  Process* process = idle_.back().release();
  idle_.pop_back();
  lock.unlock();
  return {process, [this](Process* returned) {
            const std::lock_guard relock(mutex_);
            idle_.emplace_back(returned);
            has_idle_.notify_one();
          }};
}

}  // namespace nmgen
