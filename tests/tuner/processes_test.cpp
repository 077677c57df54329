// Tuners as real processes: killed, many at once, and each with a shard.
#include <csignal>

#include <sys/wait.h>
#include <unistd.h>

#include "support/errors.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/scoped_variable.hpp"
#include "tests/tuner/scripted_search.hpp"
#include "tuner/shard.hpp"

namespace nmgen {
namespace {

/// The child exits with 0 if `work` returns true.
pid_t start(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(work() ? 0 : 1);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    _exit(2);
  }
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace

TEST_CASE_METHOD(ScriptedSearch, "a tuner that is killed at any step loses at most the problem in hand") {
  const std::vector<Job> jobs = {job(2), job(4)};
  int steps = 0;
  int steps_of_first = 0;
  const auto count = [&](const Trial* trial) {
    ++steps;
    if (trial != nullptr && trial->problem == jobs[0].problem->key()) steps_of_first = steps + 1;
  };
  const auto undisturbed = tune_all({2, count}, jobs);

  for (int fatal = 1; fatal <= steps; fatal += 3) {
    CAPTURE(fatal);
    std::filesystem::remove(user);
    const auto die = [step = 0, fatal](const Trial*) mutable {
      if (++step == fatal) std::raise(SIGKILL);
    };
    REQUIRE(WTERMSIG(status_of(start([&] { return tune_all({2, die}, jobs).empty(); }))) == SIGKILL);

    std::vector<Job> resumed = jobs;
    if (fatal > steps_of_first) resumed[0].make_workload = nullptr;  // It must not be timed again.
    CHECK(tune_all({2}, resumed) == undisturbed);
  }
}

TEST_CASE_METHOD(ScriptedSearch, "sixteen processes tune and run against one database") {
  const std::vector<Job> jobs = {job(2), job(4)};
  const auto alone = tune_all({2}, jobs);  // This also fills the emulator's own cache, which saves the others time.
  user = folder / "new/shared.db";

  const auto runs_rightly = [&] {
    Dispatcher dispatcher(device, user, {});
    return workload.check(dispatcher.resolve(problem).plan).fault.empty();
  };
  std::vector<pid_t> children(16);
  for (int rank = 0; pid_t & child : children) {
    const std::span<const Job> part = Shard{rank++ % 2, 2}.part_of<Job>(jobs);
    child = start([&] { return runs_rightly() && tune_all({2}, {part.begin(), part.end()})[0] && runs_rightly(); });
  }
  for (const pid_t child : children) CHECK(status_of(child) == 0);

  const Database database(user, Database::Access::read);
  database.check_integrity();
  CHECK(database.contenders() == std::vector{*alone[0], *alone[1]});
}

TEST_CASE("shards cover a list once, in parts of nearly one size") {
  const std::vector<int> all = {0, 1, 2, 3, 4, 5, 6};
  const int count = GENERATE(1, 3, 7, 10);
  std::vector<int> joined;
  for (int index = 0; index < count; ++index) {
    const std::span<const int> part = Shard::parse(fmt::format("{}/{}", index, count)).part_of<int>(all);
    CHECK(part.size() - all.size() / count <= 1);
    joined.insert(joined.end(), part.begin(), part.end());
  }
  CHECK(joined == all);
  CHECK_THROWS_WITH(Shard::parse(GENERATE("4/4", "-1/4", "1", "0/0", "1/2x", "/2")), contains("from 0 to N-1"));
}

TEST_CASE("an automatic shard is torchrun's, else Slurm's") {
  const ScopedVariable rank("RANK", "5"), world("WORLD_SIZE", "16"), local("LOCAL_RANK", "1");
  const ScopedVariable task("SLURM_PROCID", "2"), tasks("SLURM_NTASKS", "4"), local_task("SLURM_LOCALID", nullptr);
  const auto found = [] {
    const Shard shard = Shard::parse("auto");
    return std::vector{shard.index, shard.count, shard.local_rank};
  };
  CHECK(found() == std::vector{5, 16, 1});
  rank.set("16");
  CHECK_THROWS_WITH(found(), contains("RANK/WORLD_SIZE: '16/16'"));
  rank.set(nullptr);
  CHECK(found() == std::vector{2, 4, 0});
  task.set(nullptr);
  CHECK_THROWS_WITH(found(), contains("torchrun"));
}

}  // namespace nmgen
