#include <csignal>
#include <span>

#include <sys/wait.h>
#include <unistd.h>

#include "generator/compiler/nvrtc.hpp"
#include "generator/compiler/processes.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"
#include "tests/support/catch.hpp"

namespace nmgen {
namespace {

const Target h100 = Target::named("H100");

/// Its binary is the source, and its flaw says where it ran and for what.
struct EchoCompiler : Compiler {
  std::string version() const override { return "echo"; }
  std::vector<std::string> options(const Target& /*target*/) const override { return {}; }

  Compiled compile(const Kernel& kernel, const Target& target) const override {
    const bool is_in_child = getpid() != owner;
    if (kernel.name == "fatal" && is_in_child) std::raise(SIGKILL);
    if (kernel.name == "wrong") fail("{} is wrong", kernel.source);
    const auto bytes = std::as_bytes(std::span(kernel.source));
    return {{bytes.begin(), bytes.end()}, fmt::format("{}, {}", is_in_child ? "child" : "parent", target.arch_name())};
  }

  pid_t owner = getpid();
};

}  // namespace

TEST_CASE("a compiler process gives the cubin that NVRTC gives here") {
  const Kernel kernel{"probe", R"(extern "C" __global__ void probe(float* data) { *data = 1; })"};
  CHECK(CompilerProcesses(Nvrtc::newest()).compile(kernel, h100).binary ==
        Nvrtc::newest().compile(kernel, h100).binary);
}

TEST_CASE("each thread gets its own answer from another process, however long it is") {
  const EchoCompiler echo;
  const CompilerProcesses processes(echo);
  std::vector<Compiled> answers(20);
  parallel_for(std::ssize(answers), [&](int64_t i) {
    answers[i] = processes.compile({"kernel", std::string(1 + (i << 16), static_cast<char>(i))}, h100);
  });
  for (size_t i = 0; i < answers.size(); ++i) {
    CHECK((answers[i].binary == std::vector(1 + (i << 16), static_cast<std::byte>(i))));
    CHECK(answers[i].flaw == "child, sm_90a");
  }
}

TEST_CASE("a compiler process passes an error on, and goes on working") {
  const EchoCompiler echo;
  const CompilerProcesses processes(echo);
  CHECK_THROWS_WITH(processes.compile({"wrong", "this"}, h100), "this is wrong");
  CHECK(processes.compile({"kernel", "text"}, Target::named("A100")).flaw == "child, sm_80");
}

TEST_CASE("a compiler process that is killed costs no kernel, and none is left behind") {
  {
    const EchoCompiler echo;
    const CompilerProcesses processes(echo);
    CHECK(processes.compile({"fatal", "text"}, h100).flaw == "parent, sm_90a");
    CHECK(processes.compile({"kernel", "text"}, h100).binary.size() == 4);
  }
  CHECK(waitpid(-1, nullptr, WNOHANG) == -1);
}

}  // namespace nmgen
